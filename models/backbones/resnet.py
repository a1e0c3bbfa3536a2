"""ResNet and ResNeXt, plain or deformable, with group norms or with folded batch norms."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.backbones.backbone import Backbone
from deformserve.models.geometry import DeformableLayer, KernelGeometry, ReceptiveField
from deformserve.models.layers.convs import ConvNorm, ConvRelu, DeformConvRelu
from deformserve.models.layers.global_context import GlobalContextBlock
from deformserve.models.spec import ResNetSpec

Conv3x3Factory = Callable[[int, int, int], ConvRelu]
"""Builds a stage's next 3 x 3 layer from its input channels, output channels and stride."""

# The API and exported models name a backbone's deformable layers with this prefix.
_PUBLIC_NAME_PREFIX = "trunk.stages"


def _build_shortcut(in_channels: int, out_channels: int, stride: int, spec: ResNetSpec) -> nn.Module:
    if stride == 1 and in_channels == out_channels:
        return nn.Identity()
    if spec.norm_groups is not None or any(spec.context_widths):
        return ConvNorm(in_channels, out_channels, 1, stride, norm_groups=spec.norm_groups)
    # The projection's bias is folded into that of the block's last layer, which saves a pass over the widest map.
    return nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)


class BasicBlock(nn.Module):
    __jit_unused_properties__ = ("last_conv",)

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, build_conv3x3: Conv3x3Factory, spec: ResNetSpec
    ) -> None:
        super().__init__()
        self.conv1 = build_conv3x3(in_channels, out_channels, stride)
        self.conv2 = build_conv3x3(out_channels, out_channels, 1)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride, spec)

    @property
    def last_conv(self) -> ConvRelu:
        return self.conv2

    def forward(self, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        output: Tensor = self.conv2(self.conv1(x, None, outputs), self.shortcut(x), outputs)
        return output


class Bottleneck(nn.Module):
    __jit_unused_properties__ = ("last_conv",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int,
        build_conv3x3: Conv3x3Factory,
        spec: ResNetSpec,
        stage: int,
    ) -> None:
        super().__init__()
        width = (spec.width if spec.groups == 1 else spec.group_width * spec.groups) << stage
        strides = (stride, 1) if spec.stride_first else (1, stride)
        self.conv1 = ConvRelu(in_channels, width, 1, strides[0], norm_groups=spec.norm_groups)
        self.conv2 = build_conv3x3(width, width, strides[1])
        self.conv3 = ConvRelu(width, out_channels, 1, norm_groups=spec.norm_groups)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride, spec)
        context_width = spec.context_widths[stage]
        self.context_block = GlobalContextBlock(out_channels, context_width) if context_width else None

    @property
    def last_conv(self) -> ConvRelu:
        return self.conv3

    def forward(self, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        hidden = self.conv2(self.conv1(x), None, outputs)
        if self.context_block is not None:
            return F.relu(self.context_block(self.conv3.convolve(hidden)) + self.shortcut(x))
        output: Tensor = self.conv3(hidden, self.shortcut(x))
        return output


def _build_blocks(spec: ResNetSpec, stage: int, in_channels: int, out_channels: int) -> Iterator[nn.Module]:
    depth = spec.depths[stage]
    remaining_counts = iter(reversed(range(depth if spec.bottleneck else 2 * depth)))

    def build_conv3x3(conv_in: int, conv_out: int, stride: int) -> ConvRelu:
        remaining_count = next(remaining_counts)
        dilation = spec.dilations[stage] if spec.bottleneck or spec.dilate_both or remaining_count % 2 else 1
        if remaining_count >= spec.deformable[stage]:
            return ConvRelu(conv_in, conv_out, 3, stride, dilation, spec.groups, spec.norm_groups)
        return DeformConvRelu(
            conv_in, conv_out, stride, dilation, spec.groups, spec.offset_groups, spec.modulated, spec.norm_groups
        )

    for stride in [spec.strides[stage]] + [1] * (depth - 1):
        if spec.bottleneck:
            yield Bottleneck(in_channels, out_channels, stride, build_conv3x3, spec, stage)
        else:
            yield BasicBlock(in_channels, out_channels, stride, build_conv3x3, spec)
        in_channels = out_channels


class ResNet(Backbone):
    def __init__(self, spec: ResNetSpec) -> None:
        super().__init__()
        self.stem = ConvRelu(3, spec.stem_width or spec.width, 7, 2, norm_groups=spec.norm_groups)
        self.channels = [(4 if spec.bottleneck else 1) * spec.width << stage for stage in range(4)]
        channels = [self.stem.out_channels, *self.channels]
        self.stages = nn.ModuleList(
            nn.ModuleList(_build_blocks(spec, stage, *channels[stage : stage + 2])) for stage in range(4)
        )
        field = ReceptiveField().apply_kernels(self.stem.get_kernel_geometry(), KernelGeometry(3, 2, 1))
        receptive_fields: list[ReceptiveField] = []
        layers_by_stage: list[list[DeformableLayer]] = []
        for index, stage in enumerate(self.stages):
            layers_by_stage.append([])
            for name, conv in stage.named_modules(prefix=f"{_PUBLIC_NAME_PREFIX}.{index}"):
                if isinstance(conv, DeformConvRelu):
                    layers_by_stage[-1].append(conv.declare_layer(name, field))
                if isinstance(conv, ConvRelu):
                    field = field.apply_kernels(conv.get_kernel_geometry())
            receptive_fields.append(field)
        self.receptive_fields, self.deformable_layers_by_stage = receptive_fields, layers_by_stage

    def forward(self, pixels: Tensor, outputs: dict[str, Tensor]) -> list[Tensor]:
        """Return each stage's map for normalized `pixels` [N, 3, H, W], and add offsets and modulation to `outputs`."""
        x = F.max_pool2d(self.stem(pixels), 3, 2, 1)
        feature_maps = []
        for stage in self.stages:
            for block in stage:  # type: ignore[attr-defined]
                x = block(x, outputs)
            feature_maps.append(x)
        return feature_maps

    def list_blocks(self) -> list[BasicBlock | Bottleneck]:
        return [module for module in self.stages.modules() if isinstance(module, BasicBlock | Bottleneck)]

    def list_residual_layers(self) -> dict[nn.Module, nn.Module | None]:
        return {
            block.last_conv: block.shortcut if isinstance(block.shortcut, nn.Conv2d) else None
            for block in self.list_blocks()
        }

    def list_quantized_layers(self) -> list[nn.Module]:
        convs = [layer for block in self.list_blocks() for layer in block.children() if isinstance(layer, nn.Conv2d)]
        return [conv for conv in convs if not isinstance(conv, DeformConvRelu)]
