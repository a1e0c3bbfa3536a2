"""Cross stage partial (CSP) layers (Wang et al. 2020), as YOLOX and RTMDet build them."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.layers.convs import ConvSilu
from deformserve.models.spec import CspBlockSpec


def build_conv(in_channels: int, out_channels: int, depthwise: bool, kernel: int = 3, stride: int = 1) -> nn.Module:
    """Return a convolution with SiLU or, if `depthwise`, a depthwise and a pointwise one."""
    if not depthwise:
        return ConvSilu(in_channels, out_channels, kernel, stride)
    depthwise_conv = ConvSilu(in_channels, in_channels, kernel, stride, groups=in_channels)
    pointwise_conv = ConvSilu(in_channels, out_channels, 1)
    return nn.Sequential(OrderedDict(depthwise_conv=depthwise_conv, pointwise_conv=pointwise_conv))


class CspBlock(nn.Module):
    def __init__(self, spec: CspBlockSpec, width: int, is_residual: bool) -> None:
        super().__init__()
        self.is_residual, is_darknet = is_residual, spec.variant == "darknet"
        self.conv1 = ConvSilu(width, width, 1) if is_darknet else build_conv(width, width, spec.depthwise)
        self.conv2 = build_conv(width, width, spec.depthwise) if is_darknet else build_conv(width, width, True, 5)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.conv2(self.conv1(x))
        return output + x if self.is_residual else output


class CspLayer(nn.Module):
    def __init__(self, spec: CspBlockSpec, in_channels: int, out_channels: int, depth: int, is_residual: bool) -> None:
        super().__init__()
        width = int(out_channels * spec.expand_ratio)
        self.main_conv, self.short_conv = ConvSilu(in_channels, width, 1), ConvSilu(in_channels, width, 1)
        self.blocks = nn.Sequential(*(CspBlock(spec, width, is_residual) for _ in range(depth)))
        self.attention = nn.Conv2d(2 * width, 2 * width, 1) if spec.channel_attention else None
        self.final_conv = ConvSilu(2 * width, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.blocks(self.main_conv(x)), self.short_conv(x)], 1)
        if self.attention is not None:
            x = x * F.hardsigmoid(self.attention(x.mean([2, 3], keepdim=True)))
        output: Tensor = self.final_conv(x)
        return output


class SppBlock(nn.Module):
    """Concatenates its input with stride-1 max pooling at each of `kernels`, which are odd and ascending."""

    def __init__(self, channels: int, kernels: tuple[int, ...]) -> None:
        super().__init__()
        # Pooling the previous result with a small window gives a large window's maximum.
        self.increments = [kernel - previous + 1 for previous, kernel in pairwise((1, *kernels))]
        self.conv1 = ConvSilu(channels, channels // 2, 1)
        self.conv2 = ConvSilu(channels // 2 * (len(kernels) + 1), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.conv1(x)]
        for kernel in self.increments:
            levels.append(F.max_pool2d(levels[-1], [kernel, kernel], [1, 1], [kernel // 2, kernel // 2]))
        output: Tensor = self.conv2(torch.cat(levels, 1))
        return output
