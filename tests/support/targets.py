"""The targets that tests run a bundle on."""

import onnxruntime
import pytest
import torch

from deformserve.export.runtime.backends import BACKENDS, FORMATS
from deformserve.export.runtime.target import ExecutionTarget

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_onnx_cuda = pytest.mark.skipif(
    not torch.cuda.is_available() or "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a GPU and onnxruntime-gpu",
)


def mark_gpu_target(runtime, precision):
    """Return a test parameter for GPU 0, which is skipped where `runtime` cannot use a GPU."""
    marks = pytest.mark.gpu, needs_onnx_cuda if runtime == "onnx" else needs_gpu
    return pytest.param(ExecutionTarget(runtime, precision, 0), marks=marks)


CPU_TARGETS = [ExecutionTarget(name, "fp32") for name in BACKENDS] + [
    ExecutionTarget(name, "bf16") for name in ("openvino", "pt2", "torchscript")
]
GPU_TARGETS = [mark_gpu_target(name, precision) for name in FORMATS for precision in ("fp32", "fp16")]
