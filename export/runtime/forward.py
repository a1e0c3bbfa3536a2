"""The forward pass that torch's CPU and CUDA runtimes share."""

from collections.abc import Callable

import torch
from torch import Tensor

ForwardFunction = Callable[[Tensor, Tensor], list[Tensor]]
"""Maps uint8 pixels [N, H, W, 3] and int64 sizes [N, 2] to a detector's outputs, in its schema's order."""


def run_model(model: ForwardFunction, pixels: Tensor, sizes: Tensor) -> list[Tensor]:
    """Call `model` in inference mode."""
    with torch.inference_mode():
        return model(pixels, sizes)


def widen_bfloat16(tensor: Tensor) -> Tensor:
    """Return `tensor` as fp32 if it is bf16, which NumPy does not support, and otherwise unchanged."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
