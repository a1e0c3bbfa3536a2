"""The feature pyramid network (Lin et al. 2017), built as MMDetection builds it."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.layers.convs import ConvNorm
from deformserve.models.spec import FpnSpec


class Fpn(nn.Module):
    def __init__(self, spec: FpnSpec, backbone_channels: list[int]) -> None:
        super().__init__()
        self.first_stage, self.extra_source = spec.first_stage, spec.extra
        self.relu_between_extras = spec.relu_between_extras
        build_conv = partial(ConvNorm, out_channels=spec.width, norm_groups=spec.norm_groups)
        self.lateral_convs = nn.ModuleList(
            build_conv(in_channels, kernel_size=1) for in_channels in backbone_channels[self.first_stage :]
        )
        self.output_convs = nn.ModuleList(build_conv(spec.width, kernel_size=3) for _ in self.lateral_convs)
        self.extra_convs = nn.ModuleList()
        for index in range(spec.levels - len(self.lateral_convs)):
            in_channels = backbone_channels[-1] if spec.extra == "on_input" and index == 0 else spec.width
            self.extra_convs.append(
                nn.MaxPool2d(1, 2) if spec.extra == "subsample" else build_conv(in_channels, kernel_size=3, stride=2)
            )

    def forward(self, feature_maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the pyramid's levels [N, width, H, W], finest first, for both the dense head and the RoI head."""
        merged = []
        for index, lateral_conv in enumerate(self.lateral_convs):
            merged.append(lateral_conv(feature_maps[self.first_stage + index]))
        for index in range(len(merged) - 1, 0, -1):
            merged[index - 1] = merged[index - 1] + F.interpolate(merged[index], scale_factor=2.0)
        levels = []
        for index, output_conv in enumerate(self.output_convs):
            levels.append(output_conv(merged[index]))
        source = levels[-1]
        if self.extra_source == "on_input":
            source = feature_maps[-1]
        elif self.extra_source == "on_lateral":
            source = merged[-1]
        for extra_conv in self.extra_convs:
            levels.append(extra_conv(source))
            source = levels[-1].relu() if self.relu_between_extras else levels[-1]
        return levels, levels

    def list_quantized_layers(self) -> list[nn.Module]:
        return [*self.lateral_convs, *self.output_convs]
