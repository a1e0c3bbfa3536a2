import sys

import mosec
from baseline_model import PORT, WORKER_COUNT, BaselineModel


class DetectWorker(mosec.Worker):
    def __init__(self):
        self.model = BaselineModel()

    def deserialize(self, data):
        return data

    def forward(self, data):
        return self.model.detect(data)


if __name__ == "__main__":
    sys.argv += ["--address", "127.0.0.1", "--port", str(PORT), "--timeout", "300000", "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(DetectWorker, num=WORKER_COUNT, timeout=300, route="/detect")
    server.run()
