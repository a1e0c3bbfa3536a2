"""Cached bundles for the benchmarks. `python -m benchmarks.exports` builds them and the baselines in parallel."""

import time

import loky
import typer

from benchmarks import log_messages
from benchmarks.baseline import export_baseline_onnx
from benchmarks.directories import WORK_DIRECTORY
from deformserve.export.default import compute_default_bundle_name
from tests.support import mmdetection
from tests.support.server import run_cli

FASTER_RCNN_CONFIG = mmdetection.build_config(64, 50, 256, 1024, 80, scale=(1333, 800), proposal_count=1000)


def export_cached_bundle(name, list_arguments, allow_exclusions=False):
    """Return the bundle `name`. If it is not cached, export it with `list_arguments(cache_directory)`."""
    bundle_directory = WORK_DIRECTORY / compute_default_bundle_name() / name
    if not bundle_directory.exists():
        bundle_directory.parent.mkdir(parents=True, exist_ok=True)
        arguments, start_time = list_arguments(bundle_directory.parent), time.perf_counter()
        process = run_cli("export", *arguments, "-o", bundle_directory)
        assert process.returncode == 0, process.stderr
        file_names = process.stdout.rpartition(": ")[2].strip()
        print(f"Exported {name} in {time.perf_counter() - start_time:.0f} s: {file_names}")
        assert allow_exclusions or log_messages.ARTIFACT_EXCLUDED not in process.stderr, process.stderr
    return bundle_directory


def export_default():
    """Return a bundle of the default detector in every format. It is reused until the source changes."""
    return export_cached_bundle("default", lambda _: [])


def export_faster_rcnn():
    """Return a bundle of Faster R-CNN R50-FPN with DCN in c3 to c5, with seeded random weights."""

    def save_checkpoint(directory):
        model = mmdetection.FasterRcnn(FASTER_RCNN_CONFIG)
        return [mmdetection.save_checkpoint(model, directory / "faster-rcnn.pth", FASTER_RCNN_CONFIG)]

    return export_cached_bundle("faster-rcnn", save_checkpoint)


def main(device: str = "cuda"):
    batch_sizes = (1, 16) if device == "cuda" else (1,)
    with loky.ProcessPoolExecutor(4) as executor:
        futures = [executor.submit(export_default), executor.submit(export_faster_rcnn)]
        futures += [executor.submit(export_baseline_onnx, batch_size) for batch_size in batch_sizes]
        for future in futures:
            future.result()


if __name__ == "__main__":
    typer.run(main)
