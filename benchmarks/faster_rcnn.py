"""A full-size imported Faster R-CNN, compared with eager torchvision operators: `python -m benchmarks.faster_rcnn`."""

import loky
import numpy as np
import torch
import typer

from benchmarks import log_messages
from benchmarks.exports import FASTER_RCNN_CONFIG, export_faster_rcnn
from benchmarks.images import read_validation_images, resize_jpeg
from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.export.bundle import Bundle
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.load import load_runtime
from deformserve.export.runtime.target import ExecutionTarget
from tests.support import mmdetection
from tests.support.images import decode_image
from tests.support.server import start_server


def create_runtime_call(bundle, target, pixels):
    """Return a call that runs one decoded image, from host memory to host memory, and returns its scores."""
    runtime = load_runtime(bundle, target, loky.cpu_count())
    batch = create_batch([pixels], bundle.manifest.spec.input)._replace(
        needs_sampling_outputs=[False], needs_parity_outputs=False
    )
    runtime.warm_up_shape(batch.padded_size, 1)
    return lambda: runtime.submit(batch)()[0]["scores"]


@torch.no_grad()
def main(device: str = "cuda" if torch.cuda.is_available() else "cpu"):
    """Measure latency at batch size 1. The eager model's input is already decoded and on its device."""
    print(describe_hardware(device))
    bundle_directory, gpu = export_faster_rcnn(), 0 if device == "cuda" else None
    image = resize_jpeg(read_validation_images()[0], (1333, 800))
    pixels = np.asarray(decode_image(image))
    with start_server(bundle_directory, ready=False, device=device, workers=1, max_batch=1) as service:
        model = mmdetection.FasterRcnn(FASTER_RCNN_CONFIG).to(device)
        device_pixels = torch.tensor(pixels, device=device)
        bundle = Bundle.from_directory(bundle_directory)
        runtime_calls = {
            precision: create_runtime_call(bundle, ExecutionTarget("pt2", precision, gpu), pixels)
            for precision in (["fp32"] if gpu is None else ["fp32", "fp16"])
        }
        np.testing.assert_allclose(runtime_calls["fp32"]()[:10], model(device_pixels)[1][:10].cpu(), atol=0.01)

        # Loading a runtime disabled TF32, which torch enables by default for convolutions.
        @torch.backends.cudnn.flags(enabled=True, allow_tf32=True)
        def run_eager():
            return model(device_pixels)[1].tolist()

        baselines = {"eager torchvision operators, fp32": run_eager}
        if gpu is not None:
            baselines["eager torchvision operators, autocast"] = torch.autocast("cuda")(run_eager)
        implementations = baselines | {
            f"deformserve, in process, pt2 {precision}": call for precision, call in runtime_calls.items()
        }
        service.wait_until_ready()
        assert log_messages.TARGET_SKIPPED not in service.read_log(), service.read_log()
        (worker,) = service.client.get("/v1/models").json()["models"][0]["workers"]
        http_name = f"deformserve, a JPEG over HTTP, {worker['runtime']} {worker['precision']}"
        implementations[http_name] = lambda: service.detect_one(image)
        latencies = measure_latency(implementations, device, call_count=1 if gpu is None else 8)
    baseline_latency = min(latencies[name] for name in baselines)
    rows = [[name, 1e3 * latency, baseline_latency / latency] for name, latency in latencies.items()]
    header = ["", "ms per image", "speedup over eager"]
    print_table("Faster R-CNN R50-FPN with DCN in c3 to c5, at 800 x 1333", header, rows)


if __name__ == "__main__":
    typer.run(main)
