"""CenterNet's neck (Zhou et al. 2019): 3 x 3 convolutions that alternate with transposed ones."""

from torch import Tensor, nn

from deformserve.models.geometry import DeformableLayer, ReceptiveField
from deformserve.models.layers.convs import ConvRelu, DeformConvRelu
from deformserve.models.spec import DeconvNeckSpec


class DeconvNeck(nn.Module):
    __jit_ignored_attributes__ = ("deformable_layers",)

    def __init__(self, spec: DeconvNeckSpec, in_channels: int, field: ReceptiveField) -> None:
        super().__init__()
        self.convs, self.upsamples = nn.ModuleList(), nn.ModuleList()
        layers: list[DeformableLayer] = []
        for index, width in enumerate(spec.widths):
            conv = DeformConvRelu(in_channels, width) if spec.deformable else ConvRelu(in_channels, width, 3)
            if isinstance(conv, DeformConvRelu):
                layers.append(conv.declare_layer(f"neck.convs.{index}", field))
            self.convs.append(conv)
            self.upsamples.append(nn.ConvTranspose2d(width, width, 4, 2, 1))
            in_channels, field = width, field.apply_kernels(conv.get_kernel_geometry()).upsample()
        self.deformable_layers, self.stride = layers, field.stride

    def forward(self, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        """Upsample `x` [N, C, H, W], and add the offsets and modulation to `outputs`."""
        # TorchScript's `zip` has no `strict`.
        for conv, upsample in zip(self.convs, self.upsamples):  # noqa: B905
            x = upsample(conv(x, None, outputs)).relu()
        return x
