"""Necks with no pyramid. Each returns one feature map for the dense head and one for the RoI head."""

from torch import Tensor, nn

from deformserve.models.layers.convs import ConvRelu
from deformserve.models.spec import ReductionSpec


class ReductionNeck(nn.Module):
    def __init__(self, spec: ReductionSpec, backbone_channels: list[int]) -> None:
        super().__init__()
        self.reduce = ConvRelu(backbone_channels[3], spec.width, 1)

    def forward(self, feature_maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [feature_maps[2]], [self.reduce(feature_maps[3])]

    def list_quantized_layers(self) -> list[nn.Module]:
        return [self.reduce]


class LastStageNeck(nn.Module):
    def forward(self, feature_maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [feature_maps[3]], [feature_maps[3]]

    def list_quantized_layers(self) -> list[nn.Module]:
        return []
