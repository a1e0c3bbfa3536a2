"""The base class of every backbone."""

from typing import TYPE_CHECKING

from torch import nn

from deformserve.models.geometry import DeformableLayer, ReceptiveField
from deformserve.models.layers.convs import ConvNorm, DeformConvRelu


class Backbone(nn.Module):
    """`forward(pixels, outputs)` returns each stage's feature map, and adds offsets and modulation to `outputs`."""

    __jit_ignored_attributes__ = ("receptive_fields", "deformable_layers_by_stage")

    # TorchScript would try to compile these annotations.
    if TYPE_CHECKING:
        stem: ConvNorm
        stages: nn.ModuleList
        # Each list has an entry for each stage.
        channels: list[int]
        receptive_fields: list[ReceptiveField]
        deformable_layers_by_stage: list[list[DeformableLayer]]

    def list_deformable_layers(self) -> list[DeformableLayer]:
        return [layer for stage in self.deformable_layers_by_stage for layer in stage]

    def list_offset_layers(self) -> list[nn.Module]:
        return [module.offset for module in self.stages.modules() if isinstance(module, DeformConvRelu)]

    def list_quantized_layers(self) -> list[nn.Module]:
        """Return the convolutions that run in int8. The first of them reads the stem's output."""
        raise NotImplementedError

    def list_residual_layers(self) -> dict[nn.Module, nn.Module | None]:
        """Return the convolutions whose output is added to a shortcut, each with its projection if it has one."""
        return {}
