"""Full-size model zoo configs, compared with MMDetection: `python -m benchmarks.zoo PYTHON [CONFIG...]`.

PYTHON is the interpreter of an environment with mmdet 3.3.0 and a compiled mmcv. The weights are random.
"""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks import log_messages
from benchmarks.images import get_image_directory
from benchmarks.report import describe_hardware, print_table
from deformserve.export.build import build_minimal_bundle
from deformserve.export.bundle import read_manifest
from deformserve.export.runtime.backends import BACKENDS
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.data.discovery import scan_directory
from deformserve.models.importers.load import load_detector
from tests.support.mmdetection import count_matches
from tests.support.server import run_cli, start_server

# One config per architecture. The zoo's other accepted configs combine the same modules.
_CONFIGS = [
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
    "dcn/cascade-mask-rcnn_x101-32x4d-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2/faster-rcnn_r50-mdconv-group4-c3-c5_fpn_1x_coco.py",
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
    "dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
    "gfl/gfl_r101-dconv-c3-c5_fpn_ms-2x_coco.py",
    "atss/atss_r50_fpn_1x_coco.py",
    "faster_rcnn/faster-rcnn_r50-caffe-dc5_1x_coco.py",
    "vfnet/vfnet_r50-mdconv-c3-c5_fpn_ms-2x_coco.py",
    "reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco.py",
    "tood/tood_r50_fpn_1x_coco.py",
    "fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
    "foveabox/fovea_r50_fpn_gn-head-align_4xb4-2x_coco.py",
    "centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco.py",
    "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
    "yolox/yolox_s_8xb8-300e_coco.py",
    "rtmdet/rtmdet_s_8xb32-300e_coco.py",
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco.py",
    "deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py",
    "dino/dino-4scale_r50_8xb2-12e_coco.py",
    "htc/htc_r50_fpn_1x_coco.py",
    "gcnet/mask-rcnn_r50-syncbn-gcb-r16-c3-c5_fpn_1x_coco.py",
]
IMAGE_PATHS = scan_directory(get_image_directory()).image_paths[:3]


def find_config_directory(python):
    """Return the model zoo's config directory in the environment of the interpreter `python`."""
    script = "from importlib.util import find_spec; print(*find_spec('mmdet').submodule_search_locations)"
    package_directory = subprocess.check_output([python, "-c", script], text=True)
    return Path(package_directory.strip(), ".mim", "configs")


def run_mmdetection(python, output_directories, trained_configs=(), image_paths=IMAGE_PATHS):
    """Return MMDetection's results on `image_paths` for each config.

    Args:
        output_directories: by config path, the directory that receives the checkpoint `model.pth`.
        trained_configs: the configs whose checkpoint is saved by a short training run with an EMA hook.
    """
    command = [python, Path(__file__).parent / "peers" / "with_mmdetection.py", *image_paths]
    jobs = json.dumps(
        [[str(path), str(directory), path in trained_configs] for path, directory in output_directories.items()]
    )
    process = subprocess.run(command, input=jobs, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-5000:]
    return [json.loads((directory / "results.json").read_text()) for directory in output_directories.values()]


def count_service_matches(service, spec, expected_results):
    """Return a table cell with the number of `expected_results` that `service` reproduces."""
    counts = []
    for path, expected in zip(IMAGE_PATHS, expected_results, strict=True):
        detections = service.detect_one(path.read_bytes(), threshold=0)["detections"]
        columns = ([detection[key] for detection in detections] for key in ("box", "score", "label_id"))
        counts.append(count_matches(expected, *columns, spec))
    return "{} of {}".format(*np.sum(counts, 0))


def measure_backend(bundle, backend, expected_results):
    """Serve `bundle` with default settings, which select fp32. Return the seconds per image, and the match count."""
    with start_server(bundle, runtime=backend, workers=1) as service:
        matches = count_service_matches(service, read_manifest(bundle).spec, expected_results)
        latencies = []
        for path in IMAGE_PATHS:
            start_time = time.perf_counter()
            service.detect_one(path.read_bytes())
            latencies.append(time.perf_counter() - start_time)
    return statistics.median(latencies), matches


def export_bundle(checkpoint, bundle, backend):
    """Export every format with `deformserve export`, or to save minutes, only the fp32 file of `backend`."""
    if backend is not None:
        build_minimal_bundle(load_detector(checkpoint), bundle, [ExecutionTarget(backend, "fp32")], {}, lambda _: None)
        return
    process = run_cli("export", checkpoint, "-o", bundle)
    assert process.returncode == 0, process.stderr
    print(*(line for line in process.stderr.splitlines() if log_messages.ARTIFACT_EXCLUDED in line))


def compare_config(python, config_path, directory, backends):
    """Return the table row of one config. `directory` receives its checkpoint and bundle."""
    (expected_results,) = run_mmdetection(python, {config_path: directory})
    export_bundle(directory / "model.pth", directory / "bundle", backends[0] if len(backends) == 1 else None)
    row = [config_path.stem, baseline_latency := statistics.median(result["seconds"] for result in expected_results)]
    for backend in backends:
        latency, matches = measure_backend(directory / "bundle", backend, expected_results)
        row += [latency, baseline_latency / latency, matches]
    print(*row, flush=True)
    return row


def main(
    python: Path,
    configs: Annotated[list[str] | None, typer.Argument()] = None,
    backend: Annotated[str | None, typer.Option(help="Default: all.")] = None,
):
    print(describe_hardware("cuda" if torch.cuda.is_available() else "cpu"))
    config_directory, backends, rows = find_config_directory(python), [backend] if backend else list(BACKENDS), []
    for config in configs or _CONFIGS:
        with tempfile.TemporaryDirectory() as directory:
            rows.append(compare_config(python, config_directory / config, Path(directory), backends))
    backend_columns = [column for name in backends for column in (f"{name}, s", "speedup", "matches")]
    print_table("One image at a time, in fp32", ["config", "MMDetection, s", *backend_columns], rows)


if __name__ == "__main__":
    typer.run(main)
