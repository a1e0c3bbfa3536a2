"""CSPDarknet and CSPNeXt, the backbones of YOLOX and RTMDet. The last stage has an SPP block."""

from torch import Tensor, nn

from deformserve.models.backbones.backbone import Backbone
from deformserve.models.geometry import ReceptiveField
from deformserve.models.layers.convs import ConvNorm, ConvSilu, list_plain_convs
from deformserve.models.layers.csp import CspLayer, SppBlock, build_conv
from deformserve.models.spec import CspBackboneSpec


def _apply_convs(field: ReceptiveField, module: nn.Module) -> ReceptiveField:
    convs = (conv for conv in module.modules() if isinstance(conv, ConvNorm))
    return field.apply_kernels(*(conv.get_kernel_geometry() for conv in convs))


class CspBackbone(Backbone):
    def __init__(self, spec: CspBackboneSpec) -> None:
        super().__init__()
        self.stem_convs = nn.Sequential()
        if spec.block.variant == "darknet":
            # YOLOX's space-to-depth step and the 3 x 3 convolution after it, as one convolution.
            self.stem = ConvSilu(3, spec.stem_width, 6, 2)
        else:
            half_width = spec.stem_width // 2
            self.stem = ConvSilu(3, half_width, 3, 2)
            self.stem_convs.extend([ConvSilu(half_width, half_width, 3), ConvSilu(half_width, spec.stem_width, 3)])
        self.channels, self.stages = list(spec.widths), nn.ModuleList()
        fields, in_channels = [_apply_convs(ReceptiveField(), self)], spec.stem_width
        for index, (width, depth) in enumerate(zip(spec.widths, spec.depths, strict=True)):
            is_last = index == len(spec.widths) - 1
            stage = nn.Sequential(build_conv(in_channels, width, spec.block.depthwise, stride=2))
            if is_last:
                stage.append(SppBlock(width, spec.spp_kernels))
            self.stages.append(stage.append(CspLayer(spec.block, width, width, depth, is_residual=not is_last)))
            fields.append(_apply_convs(fields[-1], stage))
            in_channels = width
        self.receptive_fields, self.deformable_layers_by_stage = fields[1:], [[] for _ in spec.widths]

    def forward(self, pixels: Tensor, outputs: dict[str, Tensor]) -> list[Tensor]:
        x = self.stem_convs(self.stem(pixels))
        feature_maps = []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps

    def list_quantized_layers(self) -> list[nn.Module]:
        return list_plain_convs(self.stem_convs, self.stages)
