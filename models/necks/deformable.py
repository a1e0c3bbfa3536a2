"""The default detector's neck: one feature map at stride 8, from the backbone's maps and DETR's memory."""

from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.geometry import ReceptiveField
from deformserve.models.layers.convs import DeformConvRelu


class DeformableNeck(nn.Module):
    """Three residual modulated deformable convolutions: one at stride 16, then two at stride 8."""

    __jit_ignored_attributes__ = ("deformable_layers",)

    def __init__(
        self, backbone_channels: list[int], receptive_fields: list[ReceptiveField], memory_channels: int, width: int
    ) -> None:
        super().__init__()
        self.from_c2 = nn.Conv2d(backbone_channels[0], width, 2, stride=2)
        self.from_c3 = nn.Conv2d(backbone_channels[1], width, 1)
        self.from_c4 = nn.Conv2d(backbone_channels[2], width, 1)
        self.from_memory = nn.Conv2d(memory_channels, width, 1)
        blocks = [DeformConvRelu(width, width) for _ in range(3)]
        self.blocks = nn.ModuleList(blocks)
        _, fine_field, coarse_field, _ = receptive_fields
        input_fields = [coarse_field, fine_field, fine_field.apply_kernels(blocks[1].get_kernel_geometry())]
        self.deformable_layers = [
            block.declare_layer(f"neck.blocks.{index}", input_fields[index]) for index, block in enumerate(blocks)
        ]

    def forward(self, feature_maps: list[Tensor], memory: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        """Return [N, width, H / 8, W / 8], and add the offsets and modulation to `outputs`."""
        coarse = self.from_c4(feature_maps[2]) + F.interpolate(self.from_memory(memory), scale_factor=2.0)
        coarse = self.blocks[0](coarse, coarse, outputs)
        fine = self.from_c2(feature_maps[0]) + self.from_c3(feature_maps[1]) + F.interpolate(coarse, scale_factor=2.0)
        fine = self.blocks[1](fine, fine, outputs)
        output: Tensor = self.blocks[2](fine, fine, outputs)
        return output

    def list_offset_layers(self) -> list[nn.Module]:
        return [block.offset for block in self.blocks if isinstance(block, DeformConvRelu)]

    def list_quantized_layers(self) -> list[nn.Module]:
        return [self.from_c2, self.from_c3, self.from_c4]
