"""Sets the precision of an eager or exported detector."""

import torch
from torch import nn


def set_precision(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the weights of `model` to `dtype`, channels last. Buffers hold coordinates, so they stay fp32."""
    for weight in model.parameters():
        layout = torch.channels_last if weight.dim() == 4 else torch.preserve_format
        weight.data = weight.data.to(dtype, memory_format=layout)
