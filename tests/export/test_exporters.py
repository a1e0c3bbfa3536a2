"""The exported files, loaded without this project's runtimes."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import torch

from deformserve.export.pt2 import load_pt2
from deformserve.export.reference_cases import create_batch
from tests.support.images import make_image
from tests.support.onnx_placement import CUDA_OPERATOR_TYPES, list_operator_types
from tests.support.parity import assert_parity, run_eager
from tests.support.tiny import SPEC

RUN_ONNX_SOURCE = """
import sys
sys.modules.update(torch=None, deformserve=None, onnx=None)
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
names = [output.name for output in session.get_outputs()]
numpy.savez(sys.argv[3], **dict(zip(names, session.run(None, dict(numpy.load(sys.argv[2]))))))
"""
RUN_TORCH_SOURCE = """
import sys, numpy, torch
import deformserve.models.ops
from deformserve.export.torchscript import load_torchscript
model = torch.export.load(sys.argv[1]).module() if sys.argv[1].endswith("pt2") else load_torchscript(sys.argv[1])
outputs = model(*map(torch.from_numpy, numpy.load(sys.argv[2]).values()))
assert "deformserve.models.detector" not in sys.modules
numpy.savez(sys.argv[3], *(output.numpy() for output in outputs))
"""


def run_script(source, model_path, batch, directory):
    """Run Python `source` on `batch` in a subprocess, and return the arrays that it saved."""
    np.savez(directory / "inputs.npz", **batch.build_inputs())
    subprocess.run([sys.executable, "-c", source, model_path, "inputs.npz", "outputs.npz"], cwd=directory, check=True)
    return dict(np.load(directory / "outputs.npz"))


@pytest.mark.parametrize(("batch_size", "size"), [(1, (32, 32)), (5, (200, 20)), (3, (97, 350))])
def test_onnx_file_runs_with_only_onnxruntime(bundle, tiny_detector, tmp_path, batch_size, size):
    images = [np.asarray(make_image(seed, size)) for seed in range(batch_size)]
    batch, schema = create_batch(images, SPEC.input), tiny_detector.output_schema
    arrays = run_script(RUN_ONNX_SOURCE, shutil.copy(bundle / "model.onnx", tmp_path), batch, tmp_path)
    for expected, actual in zip(run_eager(tiny_detector, images), batch.split_outputs(arrays, schema), strict=True):
        assert_parity(expected, actual, "fp32", schema)


@pytest.mark.parametrize("file", ["model.pt2", "model.pt"])
def test_torch_file_runs_with_only_the_plugins_at_one_row_of_cells(bundle, tiny_detector, tmp_path, file):
    images, schema = [np.asarray(make_image(size=(640, 32)))], tiny_detector.output_schema
    arrays = run_script(RUN_TORCH_SOURCE, bundle / file, create_batch(images, SPEC.input), tmp_path)
    actual = {name: array[0] for name, array in zip(schema.names, arrays.values(), strict=True)}
    (expected,) = run_eager(tiny_detector, images)
    assert_parity(expected, actual, "fp32", schema)


def test_load_pt2_moves_every_node_and_keeps_the_fused_convolution(bundle):
    model = load_pt2(bundle / "model.pt2", "meta")
    outputs = model(torch.zeros(1, 64, 96, 3, dtype=torch.uint8, device="meta"), torch.ones(1, 2, device="meta").long())
    assert {output.device.type for output in outputs} == {"meta"}
    assert {str(node.kwargs["device"]) for node in model.graph.nodes if "device" in node.kwargs} == {"meta"}
    assert model.graph.find_nodes(op="call_function", target=torch.ops.deformserve.conv2d_relu.default)


@pytest.mark.parametrize("file", ["model.onnx", "model.fp16.onnx"])
def test_onnx_graph_uses_only_operators_with_cuda_kernels(bundle, file):
    assert list_operator_types(bundle / file) - CUDA_OPERATOR_TYPES == set()


def test_onnx_graph_has_one_named_node_for_each_plugin_call(bundle):
    op_types = [node.op_type for node in onnx.load(bundle / "model.onnx").graph.node]
    assert [op_types.count(name) for name in ("DeformConv", "DeformRoiPool", "SpatialPyramidPool_4_2_1")] == [3, 2, 2]


def test_artifacts_contain_no_path_of_the_exporting_machine(bundle):
    contents = [path.read_bytes() for path in bundle.glob("*.onnx")]
    for file in ("model.pt", "model.pt2"):
        with zipfile.ZipFile(bundle / file) as archive:
            contents += [archive.read(name) for name in archive.namelist()]
    assert [content for content in contents if b"detector.py" in content or sys.prefix.encode() in content] == []
