import litserve
from baseline_model import PORT, WORKER_COUNT, BaselineModel
from fastapi import Request


class DetectApi(litserve.LitAPI):
    def setup(self, device):
        self.model = BaselineModel()

    def decode_request(self, request: Request):
        return request["file"].file.read()

    def predict(self, data):
        return self.model.detect(data)


if __name__ == "__main__":
    server = litserve.LitServer(
        DetectApi(api_path="/detect"), accelerator="cpu", workers_per_device=WORKER_COUNT, timeout=False
    )
    server.run("127.0.0.1", PORT, num_api_servers=1, log_level="error", generate_client_file=False)
