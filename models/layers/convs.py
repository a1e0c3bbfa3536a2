"""Convolutions with a folded batch norm or a group norm, and an activation."""

from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.geometry import DeformableLayer, KernelGeometry, ReceptiveField
from deformserve.models.ops import conv2d_relu, deform_conv2d


class ConvNorm(nn.Conv2d):
    """A convolution that keeps the size of its input at stride 1, then a group norm if `norm_groups` is set."""

    bias: nn.Parameter

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        norm_groups: int | None = None,
    ) -> None:
        padding = dilation * ((kernel_size - 1) // 2)
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)
        # `padding` may also be a string, which TorchScript and mypy cannot index.
        self.padding_size = padding
        self.norm = None if norm_groups is None else nn.GroupNorm(norm_groups, out_channels)

    def normalize(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x)
        return x

    def convolve(self, input: Tensor) -> Tensor:
        return self.normalize(self._conv_forward(input, self.weight, self.bias))

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input)

    def get_kernel_geometry(self) -> KernelGeometry:
        return KernelGeometry(self.kernel_size[0], self.stride[0], self.padding_size, self.dilation[0])


class ConvSilu(ConvNorm):
    def forward(self, input: Tensor) -> Tensor:
        return F.silu(self.convolve(input))


def _add_and_rectify(x: Tensor, shortcut: Tensor | None) -> Tensor:
    return (x if shortcut is None else x + shortcut).relu()


class ConvRelu(ConvNorm):
    def forward(
        self, input: Tensor, shortcut: Tensor | None = None, outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Return `relu(norm(conv(input)) + shortcut)`, all [N, C, H, W]. Only a deformable layer uses `outputs`."""
        if self.norm is not None:
            return _add_and_rectify(self.convolve(input), shortcut)
        return conv2d_relu(
            input, self.weight, self.bias, self.stride[0], self.padding_size, shortcut, self.dilation[0], self.groups
        )


class GuidedDeformConv(ConvNorm):
    """A deformable convolution with no activation, whose offsets another layer predicts."""

    def forward(self, input: Tensor, offsets: Tensor, modulation: Tensor | None = None) -> Tensor:  # type: ignore[override]
        stride, padding = (self.stride[0], self.stride[0]), (self.padding_size, self.padding_size)
        return self.normalize(deform_conv2d(input, offsets, self.weight, self.bias, stride, padding, mask=modulation))

    def describe_layer(self, name: str, offset_groups: int = 1, modulated: bool = False) -> DeformableLayer:
        """Return this layer's description, with the receptive field of the network's input as a placeholder."""
        return DeformableLayer(name, self.get_kernel_geometry(), ReceptiveField(), offset_groups, modulated)


class DeformConvRelu(ConvRelu):
    """A deformable 3 x 3 convolution that predicts its own offsets and, if `modulated`, its modulation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        offset_groups: int = 1,
        modulated: bool = True,
        norm_groups: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, 3, stride, dilation, groups, norm_groups)
        self.offset_groups, self.modulated = offset_groups, modulated
        self.offset = nn.Conv2d(in_channels, (27 if modulated else 18) * offset_groups, 3, stride, dilation, dilation)

    def declare_layer(self, name: str, input_field: ReceptiveField) -> DeformableLayer:
        """Name this layer's outputs after `name`, and return its description for the output schema."""
        layer = DeformableLayer(name, self.get_kernel_geometry(), input_field, self.offset_groups, self.modulated)
        self.offset_output, self.modulation_output = layer.offset_output, layer.modulation_output
        return layer

    def forward(
        self, input: Tensor, shortcut: Tensor | None = None, outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        """As for `ConvRelu`. It adds the offsets and modulation to `outputs`."""
        offsets = self.offset(input)
        modulation: Tensor | None = None
        if self.modulated:
            offset_channels = 18 * self.offset_groups
            offsets, modulation = offsets[:, :offset_channels], offsets[:, offset_channels:].sigmoid()
        if outputs is not None:
            outputs[self.offset_output] = offsets
            if modulation is not None:
                outputs[self.modulation_output] = modulation
        stride, padding = (self.stride[0], self.stride[0]), (self.padding_size, self.padding_size)
        dilation = self.dilation[0], self.dilation[0]
        output = deform_conv2d(input, offsets, self.weight, self.bias, stride, padding, dilation, modulation)
        return _add_and_rectify(self.normalize(output), shortcut)


def list_plain_convs(*modules: nn.Module) -> list[nn.Module]:
    """Return the `ConvNorm` layers in `modules` that int8 accelerates: those neither deformable nor depthwise."""
    return [
        layer
        for module in modules
        for layer in module.modules()
        if isinstance(layer, ConvNorm)
        and not isinstance(layer, DeformConvRelu | GuidedDeformConv)
        and not 1 < layer.groups == layer.in_channels
    ]
