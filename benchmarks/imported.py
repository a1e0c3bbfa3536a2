"""An imported Faster R-CNN with DCN over HTTP, compared with MMDetection: `python -m benchmarks.imported PYTHON`.

PYTHON is the interpreter of an environment with mmdet 3.3.0 and a compiled mmcv. The weights are random.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import typer

from benchmarks.exports import export_cached_bundle
from benchmarks.images import read_validation_images
from benchmarks.report import describe_hardware, print_table
from benchmarks.zoo import IMAGE_PATHS, find_config_directory, run_mmdetection
from deformserve.export.exporters.job import MIN_IMAGE_COUNT
from tests.support.server import start_server

_CONFIG = "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py"


def export_with_images(python, config_path):
    """Return the ONNX bundle of the model that MMDetection builds from `config_path`."""

    def save_inputs(directory):
        run_mmdetection(python, {config_path: directory / "imported-model"})
        (image_directory := directory / "imported-images").mkdir(exist_ok=True)
        for index, image in enumerate(read_validation_images()[-MIN_IMAGE_COUNT:]):
            (image_directory / f"{index}.jpg").write_bytes(image)
        return [directory / "imported-model" / "model.pth", "--format", "onnx", "--images", image_directory]

    # Random weights amplify rounding errors, so int8 can fail the parity check.
    return export_cached_bundle("imported", save_inputs, allow_exclusions=True)


def main(python: Path, rounds: int = 3):
    """Measure one image at a time, after each implementation has run once."""
    print(describe_hardware("cpu"))
    config_path = find_config_directory(python) / _CONFIG
    bundle, images = export_with_images(python, config_path), [path.read_bytes() for path in IMAGE_PATHS]
    latencies = {(baseline_name := "MMDetection fp32"): []}
    with ExitStack() as stack:
        output_directory, services = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for options in ([], ["--precision", "fp32"], ["--runtime", "onnx"]):
            service = stack.enter_context(start_server(bundle, *options, device="cpu"))
            (worker,) = service.client.get("/v1/models").json()["models"][0]["workers"]
            services[" ".join(["deformserve serve", *options, f"({worker['runtime']} {worker['precision']})"])] = (
                service
            )
            list(map(service.detect_one, images))
        for _ in range(rounds):
            (results,) = run_mmdetection(python, {config_path: output_directory})
            latencies[baseline_name].append(statistics.mean(result["seconds"] for result in results))
            for name, service in services.items():
                start_time = time.perf_counter()
                list(map(service.detect_one, images))
                latencies.setdefault(name, []).append((time.perf_counter() - start_time) / len(images))
    medians = {name: statistics.median(samples) for name, samples in latencies.items()}
    rows = [[name, latency, medians[baseline_name] / latency] for name, latency in medians.items()]
    print_table("Faster R-CNN R50-FPN with DCN, exported with --images", ["", "seconds per image", "speedup"], rows)


if __name__ == "__main__":
    typer.run(main)
