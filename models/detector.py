"""The base class of every architecture: tensors in, named tensors out."""

from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor, nn

from deformserve.models.backbones.backbone import Backbone
from deformserve.models.backbones.csp import CspBackbone
from deformserve.models.backbones.resnet import ResNet
from deformserve.models.normalise import Normalise
from deformserve.models.outputs import OutputSchema
from deformserve.models.spec import DetectorSpec, ResNetSpec

# Fractions of the learning rate. Adam moves every weight equally, and an offset sums thousands of them.
BACKBONE_LR_MULTIPLIER = 0.3
CONV_OFFSET_LR_MULTIPLIER = 0.1
FC_OFFSET_LR_MULTIPLIER = 0.01


class ParameterGroup(NamedTuple):
    lr_multiplier: float
    parameters: list[nn.Parameter]


class QuantizationPlan(NamedTuple):
    """The layers that run in int8, by their names in `named_modules()`."""

    layers: frozenset[str]
    first_layer: str
    """The layer that reads the fp32 stem's output."""
    residual_layers: dict[str, str | None]
    """The last convolution of each residual block, and the block's projection shortcut if it has one."""


class Detector(nn.Module):
    """Output shapes depend only on the input's shape, with no host synchronization, so a pass is one CUDA graph.

    A subclass builds its parts, calls `declare_outputs`, and implements `predict` and `list_quantized_layers`.
    """

    __jit_ignored_attributes__ = ("spec", "output_schema")

    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__()
        if spec.backbone is None:
            raise ValueError(f"spec.backbone is None, but {type(self).__name__} requires one")
        self.spec = spec
        self.normalize = Normalise(spec.input)
        self.backbone: Backbone = (
            ResNet(spec.backbone) if isinstance(spec.backbone, ResNetSpec) else CspBackbone(spec.backbone)
        )

    def set_long_side(self, pixels: int) -> None:
        """Scale the input's size, so that its long side is `pixels`."""
        self.spec = replace(self.spec, input=self.spec.input.with_long_side(pixels))
        self.normalize = Normalise(self.spec.input)

    def declare_outputs(self, schema: OutputSchema) -> None:
        self.output_schema, self.output_names = schema, schema.names

    def extract_features(
        self, pixels: Tensor, sizes: Tensor, outputs: dict[str, Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """Run the backbone, and add its offsets and modulation to `outputs`.

        Returns:
            Each stage's feature map [N, C, H, W], and the image bounds [N, 1, 4] as width, height, width, height.
        """
        feature_maps = self.backbone(self.normalize(pixels, sizes).type_as(self.backbone.stem.weight), outputs)
        return feature_maps, self.normalize.compute_bounds(sizes)

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        """Detect objects.

        Args:
            pixels: RGB uint8 [N, H, W, 3], padded on the right and at the bottom.
            sizes: int64 [N, 2], each image's height and width within `pixels`.

        Returns:
            At least the outputs of `output_schema`, by name.
        """
        raise NotImplementedError

    def forward(self, pixels: Tensor, sizes: Tensor) -> list[Tensor]:
        """Return the outputs of `predict` in the order of `output_schema`, as exported models do."""
        outputs = self.predict(pixels, sizes)
        return [outputs[name] for name in self.output_names]

    def list_quantized_layers(self) -> list[nn.Module]:
        """Return the convolutions and linear layers that run in int8.

        The stem gains no speed and loses low-contrast color, so it stays in fp32, as do the layers that predict
        sampling offsets or boxes.
        """
        raise NotImplementedError

    def list_offset_layers(self) -> dict[nn.Module, float]:
        """Return the layers that predict sampling offsets, each with its learning-rate multiplier."""
        return dict.fromkeys(self.backbone.list_offset_layers(), CONV_OFFSET_LR_MULTIPLIER)

    def list_parameter_groups(self) -> list[ParameterGroup]:
        """Return the trainable parameters by learning-rate multiplier, in order of first appearance."""
        multipliers = {
            parameter: multiplier
            for module, multiplier in ({self.backbone: BACKBONE_LR_MULTIPLIER} | self.list_offset_layers()).items()
            for parameter in module.parameters()
        }
        groups: dict[float, list[nn.Parameter]] = {}
        for parameter in self.parameters():
            if parameter.requires_grad:
                groups.setdefault(multipliers.get(parameter, 1.0), []).append(parameter)
        return [ParameterGroup(*group) for group in groups.items()]

    def build_quantization_plan(self) -> QuantizationPlan:
        """Return `list_quantized_layers` by name, with the structure that calibration needs."""
        names = {module: name for name, module in self.named_modules()}
        residual_layers = self.backbone.list_residual_layers()
        return QuantizationPlan(
            frozenset(names[layer] for layer in self.list_quantized_layers()),
            names[self.backbone.list_quantized_layers()[0]],
            {
                names[layer]: None if shortcut is None else names[shortcut]
                for layer, shortcut in residual_layers.items()
            },
        )
