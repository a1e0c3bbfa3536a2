"""The path aggregation neck of YOLOX and RTMDet: a top-down pass, then a bottom-up pass."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.layers.convs import ConvSilu
from deformserve.models.layers.csp import CspLayer, build_conv
from deformserve.models.spec import PafpnSpec


class Pafpn(nn.Module):
    def __init__(self, spec: PafpnSpec, backbone_channels: list[int]) -> None:
        super().__init__()
        channels, depthwise = backbone_channels[spec.first_stage :], spec.block.depthwise
        pairs = list(pairwise(channels))

        def build_layer(fine: int, out_channels: int) -> CspLayer:
            return CspLayer(spec.block, 2 * fine, out_channels, spec.depth, is_residual=False)

        self.reduce_layers = nn.ModuleList(ConvSilu(coarse, fine, 1) for fine, coarse in reversed(pairs))
        self.top_down_blocks = nn.ModuleList(build_layer(fine, fine) for fine, _ in reversed(pairs))
        self.downsamples = nn.ModuleList(build_conv(fine, fine, depthwise, stride=2) for fine, _ in pairs)
        self.bottom_up_blocks = nn.ModuleList(build_layer(fine, coarse) for fine, coarse in pairs)
        self.out_convs = nn.ModuleList(
            ConvSilu(width, spec.width, 1)
            if spec.block.variant == "darknet"
            else build_conv(width, spec.width, depthwise)
            for width in channels
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return the pyramid's levels [N, width, H, W], finest first."""
        x, laterals = feature_maps[-1], []
        # TorchScript's `zip` has no `strict`.
        for reduce_layer, block in zip(self.reduce_layers, self.top_down_blocks):  # noqa: B905
            laterals.append(reduce_layer(x))
            x = block(torch.cat([F.interpolate(laterals[-1], scale_factor=2.0), feature_maps[-1 - len(laterals)]], 1))
        merged = [x]
        for downsample, block in zip(self.downsamples, self.bottom_up_blocks):  # noqa: B905
            merged.append(block(torch.cat([downsample(merged[-1]), laterals.pop()], 1)))
        levels = []
        for index, out_conv in enumerate(self.out_convs):
            levels.append(out_conv(merged[index]))
        return levels
