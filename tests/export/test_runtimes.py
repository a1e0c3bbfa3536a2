"""Each runtime's results, and the selection among runtimes."""

import numpy as np
import pytest

from deformserve.export.bundle import Bundle, read_manifest
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.batch import Batch
from deformserve.export.runtime.load import load_first_usable, load_runtime
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError
from deformserve.models.outputs import OutputSchema, OutputSpec
from tests.support.bundles import corrupt_weight, edit_manifest
from tests.support.images import make_image
from tests.support.onnx_placement import list_cpu_nodes
from tests.support.parity import assert_parity, make_resized_images, run_eager, run_images
from tests.support.server import run_cli
from tests.support.targets import CPU_TARGETS, GPU_TARGETS, needs_onnx_cuda
from tests.support.tiny import SPEC

TARGETS = [*CPU_TARGETS, ExecutionTarget("onnx", "fp16"), *GPU_TARGETS]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_runtime_matches_eager_model_at_any_batch_size_and_index(bundle, tiny_detector, target):
    runtime = load_runtime(Bundle.from_directory(bundle), target, threads=1)
    images = make_resized_images(5)
    images[2] = np.zeros_like(images[2])
    expected = [run_eager(tiny_detector, [image])[0] for image in images]
    assert np.abs(expected[0]["boxes"] - expected[1]["boxes"]).max() > 1
    # Enough iterations that a GPU runs each shape eagerly and then as a CUDA graph, with new inputs each time.
    for shift in range(5):
        for batch_size in (1, 3, 5):
            indices = np.roll(range(5), shift)[:batch_size]
            for index, actual in zip(indices, run_images(runtime, [images[index] for index in indices]), strict=True):
                assert_parity(expected[index], actual, target.precision, runtime.output_schema)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_runtime_returns_sampling_outputs_only_for_images_that_request_them(bundle, target):
    batch = Batch([np.asarray(make_image(size=(128, 96)))] * 2, (128, 96), needs_sampling_outputs=[False, True])
    without_sampling, with_sampling = load_runtime(Bundle.from_directory(bundle), target, threads=1).submit(batch)()
    assert list(without_sampling) == ["boxes", "scores", "labels", "counts"]
    assert list(with_sampling) == read_manifest(bundle).output_schema.names


@pytest.mark.parametrize(
    ("needs_sampling", "needs_parity", "expected"),
    [([False, False], False, ["c", "c"]), ([False, True], False, ["c", "ac"]), ([True, False], True, ["abc", "bc"])],
)
def test_batch_selects_outputs_by_schema_and_not_by_name_or_order(needs_sampling, needs_parity, expected):
    purposes = {"a": "sampling", "b": "parity", "c": "detections"}
    outputs = tuple(OutputSpec(name, "image", purpose, "offsets") for name, purpose in purposes.items())
    schema, batch = OutputSchema(outputs, uses_nms=False), Batch([], (32, 32), needs_sampling, needs_parity)
    arrays = {name: np.arange(2) for name in batch.list_requested_outputs(schema)}
    assert "".join(arrays) == max(expected, key=len)
    assert batch.split_outputs(arrays, schema) == [dict.fromkeys(names, index) for index, names in enumerate(expected)]


@pytest.mark.gpu
@needs_onnx_cuda
@pytest.mark.parametrize("file", ["model.onnx", "model.fp16.onnx"])
def test_onnx_cuda_session_runs_only_shape_arithmetic_on_the_cpu(bundle, file, tmp_path):
    assert list_cpu_nodes(bundle / file, create_batch([np.asarray(make_image())] * 3, SPEC.input), tmp_path) == []


def test_load_first_usable_skips_and_logs_a_target_that_fails_parity(bundle_copy, caplog):
    corrupt_bundle = corrupt_weight(bundle_copy, "model.onnx", "roi_head.out.bias", lambda bias: bias + 1)
    targets = [ExecutionTarget("onnx", "fp32"), ExecutionTarget("torchscript", "fp32")]
    assert load_first_usable(corrupt_bundle, targets, threads=1)[0] == targets[1]
    assert "Skipping onnx fp32 on cpu" in caplog.text
    result = run_cli("serve", bundle_copy, "--port", 0, "--runtime", "onnx", "--device", "cpu")
    assert result.returncode == 1
    assert "differs from the model" in result.stderr


def test_load_runtime_rejects_an_artifact_that_requires_a_later_library(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: manifest["graphs"][0].update(least_version="99.0"))
    with pytest.raises(UnavailableError, match="requires onnxruntime 99"):
        load_runtime(Bundle.from_directory(bundle_copy), ExecutionTarget("onnx", "fp32"), threads=1)
