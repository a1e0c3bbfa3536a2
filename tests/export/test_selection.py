"""The targets that `auto` and the explicit settings select, on CPUs with different features."""

import pytest
from msgspec.structs import replace

from deformserve.export.default import declare_default_artifacts
from deformserve.export.runtime import selection

AVX2, ZEN4 = {"avx2"}, {"avx2", "avx512_vnni", "avx512_bf16"}
CPU_FP32 = "openvino fp32, onnx fp32, pt2 fp32, torchscript fp32"
GPU_FP32 = "onnx fp32, pt2 fp32, torchscript fp32"
ALL_REDUCED = "int8", "fp16", "bf16"


@pytest.fixture
def select_targets(monkeypatch):
    def select(cpu_features, gpu, precision, **artifact_fields):
        monkeypatch.setattr(selection, "_has_any_cpu_feature", lambda *names: not cpu_features.isdisjoint(names))
        artifacts = [replace(artifact, **artifact_fields) for artifact in declare_default_artifacts()]
        targets = selection.list_candidate_targets(artifacts, gpu, "auto", precision)
        return ", ".join(f"{target.runtime} {target.precision}" for target in targets)

    return select


@pytest.mark.parametrize(
    ("cpu_features", "gpu", "checked_precisions", "expected"),
    [
        (ZEN4, None, (), CPU_FP32),
        (ZEN4, 0, (), GPU_FP32),
        (AVX2, None, ALL_REDUCED, f"openvino int8, onnx int8, {CPU_FP32}"),
        (set(), None, ALL_REDUCED, CPU_FP32),
        (ZEN4, None, ("fp16", "bf16"), f"openvino bf16, pt2 bf16, torchscript bf16, {CPU_FP32}"),
        (ZEN4, 0, ALL_REDUCED, f"pt2 fp16, torchscript fp16, onnx fp16, {GPU_FP32}"),
    ],
)
def test_auto_selects_only_checked_precisions_that_the_device_accelerates(
    select_targets, cpu_features, gpu, checked_precisions, expected
):
    assert select_targets(cpu_features, gpu, "auto", checked_precisions=checked_precisions) == expected


def test_auto_selects_reduced_precisions_for_the_default_detector(select_targets):
    assert select_targets(ZEN4, None, "auto") == f"openvino int8, onnx int8, {CPU_FP32}"
    assert select_targets(ZEN4, 0, "auto") == f"pt2 fp16, torchscript fp16, onnx fp16, {GPU_FP32}"


def test_explicit_precision_needs_no_check_and_skips_emulated_openvino_bf16(select_targets):
    assert select_targets(ZEN4, None, "bf16", checked_precisions=()) == "openvino bf16, pt2 bf16, torchscript bf16"
    assert select_targets(AVX2, None, "bf16", checked_precisions=()) == "pt2 bf16, torchscript bf16"


@pytest.mark.parametrize(("cpu_features", "expected"), [(ZEN4, "onnx int8, onnx fp32"), (AVX2, "onnx fp32")])
def test_auto_skips_excluded_backends_and_int8_that_can_overflow(select_targets, cpu_features, expected):
    targets = select_targets(cpu_features, None, "auto", excluded_backends=("openvino",), may_saturate=True)
    assert targets == f"{expected}, pt2 fp32, torchscript fp32"
