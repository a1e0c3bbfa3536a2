"""A convolution fused with its bias, shortcut and ReLU: on a GPU, one pass over the output instead of four."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deformserve.models.ops.plugin import register_composite_operator


def conv2d_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    shortcut: Tensor | None = None,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """Return `relu(conv2d(input) + bias + shortcut)` for `input` [N, C, H, W] and `shortcut` [N, C', H', W']."""
    output: Tensor = torch.ops.deformserve.conv2d_relu(input, weight, bias, stride, padding, shortcut, dilation, groups)
    return output


def _run_conv2d_relu(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: int,
    padding: int,
    shortcut: Tensor | None,
    dilation: int,
    groups: int,
) -> Tensor:
    if input.is_cuda and input.dtype == torch.float16 and not weight.requires_grad:
        strides, paddings, dilations = [stride, stride], [padding, padding], [dilation, dilation]
        if shortcut is None:
            return torch.cudnn_convolution_relu(input, weight, bias, strides, paddings, dilations, groups)
        return torch.cudnn_convolution_add_relu(
            input, weight, shortcut, 1.0, bias, strides, paddings, dilations, groups
        )
    output = F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return (output if shortcut is None else output.add_(shortcut)).relu_()


# As an operator, it selects the fused kernel when it runs. A trace would keep the branch of the export's device.
register_composite_operator(
    "conv2d_relu(Tensor input, Tensor weight, Tensor bias, int stride, int padding, Tensor? shortcut, int dilation,"
    " int groups) -> Tensor",
    _run_conv2d_relu,
)
