"""The stock export: the reference model, exported by `torch.onnx` without this project."""

import warnings

import torch

from benchmarks.directories import WORK_DIRECTORY
from benchmarks.peers.reference_model import load_reference_detector


def export_baseline_onnx(batch_size=1):
    """Return the path of a cached ONNX export. It accepts any padded size, but the exporter fixes `batch_size`."""
    path = WORK_DIRECTORY / f"baseline-{batch_size}.onnx"
    if not path.exists():
        WORK_DIRECTORY.mkdir(exist_ok=True)
        # An interrupted export must not leave a truncated file in the cache.
        staging_path = path.with_suffix(".partial.onnx")
        rows, columns = torch.export.Dim("rows"), torch.export.Dim("columns")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                load_reference_detector(),
                (torch.zeros(batch_size, 3, 96, 160), torch.ones(batch_size, 2)),
                staging_path,
                dynamic_shapes=({2: 32 * rows, 3: 32 * columns}, None),
                input_names=["pixels", "sizes"],
                external_data=False,
                verbose=False,
            )
        staging_path.replace(path)
    return path
