"""Deformable DETR's neck, which projects each stage to one width and adds coarser levels."""

from torch import Tensor, nn

from deformserve.models.layers.convs import ConvNorm
from deformserve.models.spec import ChannelMapperSpec


class ChannelMapper(nn.Module):
    def __init__(self, spec: ChannelMapperSpec, backbone_channels: list[int]) -> None:
        super().__init__()
        self.first_stage, channels = spec.first_stage, backbone_channels[spec.first_stage :]
        self.convs = nn.ModuleList(
            ConvNorm(in_channels, spec.width, spec.kernel, norm_groups=spec.norm_groups) for in_channels in channels
        )
        self.extra_convs = nn.ModuleList(
            ConvNorm(spec.width if index else channels[-1], spec.width, 3, 2, norm_groups=spec.norm_groups)
            for index in range(spec.levels - len(channels))
        )

    def forward(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return the levels [N, width, H, W], finest first."""
        levels = []
        for index, conv in enumerate(self.convs):
            levels.append(conv(feature_maps[self.first_stage + index]))
        x = feature_maps[-1]
        for extra_conv in self.extra_convs:
            x = extra_conv(x)
            levels.append(x)
        return levels
