"""Runs scripted detectors on the interpreted Triton kernels, with the layouts and dtypes that a GPU would pass."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deformserve.export.exporters.torchscript import save_torchscript
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.torchscript import load_torchscript
from deformserve.models.precision import set_precision
from tests.support.parity import assert_parity, make_resized_images, run_eager, run_images
from tests.support.tiny import FAMILIES, SPEC, build_tiny_detector
from tests.support.zoo import load_case

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the compiled kernels"),
]

TRITON_OPERATORS = {"deform_conv2d", "pool_levels", "spatial_pyramid_pool", "pool_windows", "nms", "ms_deform_attn"}
CUDA_KEYSET = torch.DispatchKeySet(torch.DispatchKey.CUDA)


class TritonDispatchMode(TorchDispatchMode):
    """Dispatches each plugin to its CUDA implementation, although its tensors are on the CPU."""

    call_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "deformserve" and operator._opname in TRITON_OPERATORS:
            self.call_count += 1
            return operator.redispatch(CUDA_KEYSET, *args, **(kwargs or {}))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "spec", [SPEC, *FAMILIES.values(), "tood", "vfnet", "dino"], ids=lambda spec: getattr(spec, "name", spec)
)
def test_torchscript_on_triton_kernels_matches_eager_model(spec, precision, tmp_path):
    detector, images = (
        load_case(spec) if isinstance(spec, str) else build_tiny_detector(spec=spec),
        make_resized_images(2),
    )
    save_torchscript(detector, tmp_path / "model.pt")
    module = load_torchscript(tmp_path / "model.pt")
    set_precision(module, torch.float16 if precision == "fp16" else torch.float32)
    with TritonDispatchMode() as dispatch_mode:
        actual_outputs = run_images(TorchRuntime(module, detector.output_schema), images)
    assert dispatch_mode.call_count >= 3
    for expected, actual in zip(run_eager(detector, images), actual_outputs, strict=True):
        assert_parity(expected, actual, precision, detector.output_schema)
