"""A head's stack of 3 x 3 convolutions."""

from torch import Tensor, nn

from deformserve.models.geometry import DeformableLayer, ReceptiveField
from deformserve.models.layers.convs import ConvRelu, DeformConvRelu
from deformserve.models.spec import TowerSpec


class Tower(nn.Module):
    __jit_ignored_attributes__ = ("deformable_layers",)

    def __init__(self, spec: TowerSpec, in_channels: int, name: str) -> None:
        """`name` is the prefix of the deformable layers' public names."""
        super().__init__()
        self.layers = nn.ModuleList()
        deformable_layers: list[DeformableLayer] = []
        for index in range(spec.depth):
            channels = spec.width if index else in_channels
            if index in spec.deformable:
                conv = DeformConvRelu(
                    channels, spec.width, offset_groups=spec.offset_groups, norm_groups=spec.norm_groups
                )
                deformable_layers.append(conv.declare_layer(f"{name}.{index}", ReceptiveField()))
                self.layers.append(conv)
            else:
                self.layers.append(ConvRelu(channels, spec.width, 3, norm_groups=spec.norm_groups))
        self.deformable_layers = deformable_layers

    def forward(self, x: Tensor, outputs: dict[str, Tensor]) -> list[Tensor]:
        """Return `x` [N, C, H, W] and then each layer's output, and add the offsets and modulation to `outputs`."""
        feature_maps = [x]
        for layer in self.layers:
            feature_maps.append(layer(feature_maps[-1], None, outputs))
        return feature_maps
