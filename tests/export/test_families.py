"""Exports a tiny, randomly initialized detector of each family, and compares its runtimes with the eager model."""

import shutil

import numpy as np
import onnx
import pytest
import torch

from deformserve.export.bundle import REFERENCE_CASES_FILE, Bundle, read_manifest
from deformserve.export.parity import TOLERANCES, ParityError, compute_output_errors
from deformserve.export.quantization.calibrate import calibrate_model
from deformserve.export.quantization.quantize import quantize_model
from deformserve.export.reference_cases import create_batch, generate_synthetic_batches, load_reference_cases
from deformserve.export.runtime.load import load_runtime
from deformserve.export.runtime.onnx import OnnxCpuRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models import ops
from deformserve.models.checkpoint import load_checkpoint, save_checkpoint
from tests.support.bundles import corrupt_weight
from tests.support.images import make_encoded_image, make_image
from tests.support.onnx_placement import CUDA_OPERATOR_TYPES, list_cpu_nodes, list_operator_types
from tests.support.parity import assert_parity, make_resized_images, run_eager, run_images
from tests.support.server import start_server
from tests.support.targets import CPU_TARGETS, GPU_TARGETS, needs_onnx_cuda
from tests.support.tiny import FAMILIES, SPEC, build_tiny_detector

IMAGES = make_resized_images(3)
# An export takes a minute or two. The other families' pooling operators have their own ONNX tests in tests/models/ops,
# and test_export_command.py exports Faster R-CNN.
EXPORTED_FAMILIES = [
    pytest.param(name, marks=() if name in ("cascade", "atss") else pytest.mark.slow) for name in FAMILIES
]
# Both torch backends cast their weights with the same code, so one of them covers bf16.
TARGETS = [
    pytest.param(target, marks=pytest.mark.slow if target == ExecutionTarget("torchscript", "bf16") else ())
    for target in CPU_TARGETS
] + GPU_TARGETS

for_all_families = pytest.mark.parametrize("family", FAMILIES)
for_exported_families = pytest.mark.parametrize("family", EXPORTED_FAMILIES)


@pytest.fixture
def detector(family):
    return build_tiny_detector(spec=FAMILIES[family])


@pytest.fixture
def family_bundle(family, detector, tmp_path, export_once):
    save_checkpoint(detector, checkpoint := tmp_path / "model.safetensors")
    directory = export_once(family, checkpoint)
    files = [artifact.file for artifact in read_manifest(directory).artifacts]
    assert files == ["model.onnx", "model.fp16.onnx", "model.pt2", "model.pt"]
    return directory


@pytest.mark.parametrize("target", TARGETS, ids=str)
@for_exported_families
def test_runtime_matches_eager_model_at_any_batch_index(detector, family_bundle, target):
    runtime, schema = load_runtime(Bundle.from_directory(family_bundle), target, threads=1), detector.output_schema
    expected = [run_eager(detector, [image])[0] for image in IMAGES]
    # Enough iterations that a GPU runs the shape eagerly and then as a CUDA graph, with new inputs each time.
    for shift in range(5):
        indices = np.roll(range(3), shift)
        for index, actual in zip(indices, run_images(runtime, [IMAGES[index] for index in indices]), strict=True):
            assert_parity(expected[index], actual, target.precision, schema)
    # At these sizes the coarse feature maps have a side of one cell, unlike those that the exporters traced.
    for size in ((640, 32), (20, 128), (32, 32)) if target.precision == "fp32" else ():
        images = [np.asarray(make_image(size=size))]
        assert_parity(*run_eager(detector, images), *run_images(runtime, images), "fp32", schema)


@pytest.mark.gpu
@for_exported_families
def test_service_reports_offsets_and_bins(detector, family_bundle):
    with start_server(family_bundle, precision="fp32", workers=1) as service:
        detections = service.detect_one(make_encoded_image(), threshold=0, offsets=True)["detections"]
    assert len(detections) == 12
    sampling, schema = detections[0]["sampling"], detector.output_schema
    assert bool(sampling["layers"]) == bool(schema.layers)
    assert all(layer["points"] != layer["regular"] for layer in sampling["layers"])
    if schema.bins is None:
        assert sampling["bins"] is None
    else:
        assert len(sampling["bins"]["regular"]) == {"grid": 9, "pyramid": 50}[schema.bins]
        assert (sampling["bins"]["regular"] != sampling["bins"]["shifted"]) or schema.bins == "pyramid"


@for_exported_families
def test_parity_check_rejects_a_wrong_last_layer_even_without_detections(detector, family_bundle, tmp_path):
    *_, bias_name = (name for name in detector.state_dict() if "cls_score" in name and "offset" not in name)
    directory = shutil.copytree(family_bundle, tmp_path / "copy")
    corrupt_bundle = corrupt_weight(directory, "model.onnx", bias_name, lambda bias: bias + 0.1)
    with pytest.raises(ParityError, match="`witness`"):
        load_runtime(corrupt_bundle, ExecutionTarget("onnx", "fp32"), threads=1)
    assert read_manifest(family_bundle).artifacts[0].parity["witness"][0] < 1e-4
    # Simulate an NMS that selects nothing, on an image with no score above the threshold.
    (expected,) = load_reference_cases(family_bundle / REFERENCE_CASES_FILE, SPEC.input)[0].expected
    expected["counts"] *= 0
    actual = expected | {"scores": 0 * expected["scores"], "boxes": 0 * expected["boxes"]}
    assert compute_output_errors(expected, actual, TOLERANCES["fp32"], detector.output_schema)["boxes"][0] > 1


@for_exported_families
def test_quantize_model_has_small_error_and_cannot_saturate_on_avx2(detector, family_bundle):
    # A GPU host collects this file, and may not have OpenVINO.
    from deformserve.export.runtime.openvino import OpenVinoRuntime, read_model

    model, batch = onnx.load(family_bundle / "model.onnx"), create_batch(IMAGES, SPEC.input)
    plan = detector.build_quantization_plan()
    quantized = quantize_model(model, plan, calibrate_model(model, plan, [batch], threads=1))
    weights = [
        onnx.numpy_helper.to_array(tensor) for tensor in quantized.graph.initializer if "weight.integers" in tensor.name
    ]
    assert len(weights) > 10
    for weight in weights:
        filters = weight.T if weight.ndim == 2 else weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
        assert np.abs(filters[:, 0::2].astype(int) + filters[:, 1::2]).max() <= 128
    for runtime in (
        OnnxCpuRuntime(quantized.SerializeToString(), detector.output_schema, threads=1),
        OpenVinoRuntime(read_model(quantized), detector.output_schema, threads=1),
    ):
        for expected, actual in zip(run_eager(detector, IMAGES), run_images(runtime, IMAGES), strict=True):
            error = np.abs(actual["witness"] - expected["witness"]).mean()
            assert 0 < error < 0.05 * np.abs(expected["witness"]).mean()


@pytest.mark.parametrize("file", ["model.onnx", "model.fp16.onnx"])
@for_exported_families
def test_onnx_graph_uses_only_operators_with_cuda_kernels(family_bundle, file):
    assert list_operator_types(family_bundle / file) - CUDA_OPERATOR_TYPES == set()


@pytest.mark.gpu
@needs_onnx_cuda
@pytest.mark.parametrize("file", ["model.onnx", "model.fp16.onnx"])
@for_exported_families
def test_onnx_cuda_session_runs_only_shape_arithmetic_on_the_cpu(family_bundle, file, tmp_path):
    assert list_cpu_nodes(family_bundle / file, create_batch(IMAGES, SPEC.input), tmp_path) == []


@for_all_families
def test_checkpoint_round_trip_keeps_spec_and_weights(detector, tmp_path):
    save_checkpoint(detector, tmp_path / "checkpoint")
    loaded = load_checkpoint(tmp_path / "checkpoint")
    assert loaded.spec == detector.spec
    np.testing.assert_equal(run_eager(loaded, IMAGES), run_eager(detector, IMAGES))


@for_all_families
def test_detector_has_no_data_dependent_shape_or_host_synchronization(detector):
    """Meta tensors have no data to read, so a forward pass that runs on them can be captured in a CUDA graph."""
    inputs = [torch.from_numpy(array) for array in generate_synthetic_batches(SPEC.input)[1].build_inputs().values()]
    expected_shapes = [output.shape for output in detector(*inputs)]
    meta_outputs = detector.to("meta")(*(tensor.to("meta") for tensor in inputs))
    assert [output.shape for output in meta_outputs] == expected_shapes


@for_all_families
def test_detector_propagates_nan_logits_to_scores(family, detector):
    """NMS would otherwise turn an overflow into an image with no detections."""
    (detector.dense_head if family == "atss" else detector.proposal_generator).cls_score.bias[0] = torch.nan
    assert np.isnan(run_eager(detector, IMAGES[:1])[0]["scores"]).all()


def test_output_schema_traces_each_level_from_its_last_deformable_layer():
    schema = build_tiny_detector(spec=FAMILIES["cascade"]).output_schema
    layers = [schema.layers[index] for index in schema.trace_starts]
    assert [(layer.name.removeprefix("trunk.stages."), layer.output_field.stride) for layer in layers] == [
        ("1.0.conv2", 8), ("1.0.conv2", 8), ("2.1.conv2", 16), ("3.0.conv2", 32), ("3.0.conv2", 32),
    ]  # fmt: skip


def test_r_fcn_reports_the_bins_of_each_detections_own_class():
    detector = build_tiny_detector(spec=FAMILIES["r-fcn"])
    predictor, recorded = detector.roi_head.stages[0].cls_score, {}
    predictor.scores.register_forward_hook(lambda _, inputs, output: recorded.update(score_maps=output))
    predictor.register_forward_hook(
        lambda _, inputs, outputs: recorded.update(logits=outputs[0], regular_bins=outputs[1].regular)
    )
    (outputs,) = run_eager(detector, IMAGES[:1])
    assert len(set(outputs["labels"])) > 1
    for label, regular, shifted in zip(
        outputs["labels"], outputs["bins.regular"], outputs["bins.shifted"], strict=True
    ):
        roi_index = (recorded["regular_bins"][0] - torch.from_numpy(regular)).abs().flatten(1).sum(1).argmin()
        bins = torch.from_numpy(shifted).expand(1, 4, -1, -1, -1)
        pooled = ops.pool_multilevel_bins([recorded["score_maps"]], bins, None, [1 / 16], 4, is_dcn_v1=True, groups=4)
        assert pooled[label].mean().item() == pytest.approx(recorded["logits"][0, roi_index, label].item(), abs=1e-5)
