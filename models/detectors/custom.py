"""Adapts a user's PyTorch detector to the interface that export requires."""

import copy

import torch
from torch import Tensor, nn

from deformserve.models.errors import CheckpointError
from deformserve.models.ops import deform_conv2d
from deformserve.models.outputs import build_output_schema
from deformserve.models.spec import DetectorSpec


class PluginDeformConv2d(nn.Module):
    """A replacement for a `torchvision.ops.DeformConv2d`, with the same weights, that calls the operator plugin."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias = original.get_parameter("weight"), original.bias
        self.kernel_geometry: list[tuple[int, int]] = [
            getattr(original, name) for name in ("stride", "padding", "dilation")
        ]

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        stride, padding, dilation = self.kernel_geometry
        # Later layers may depend on torchvision's contiguous layout.
        return deform_conv2d(input, offset, self.weight, self.bias, stride, padding, dilation, mask).contiguous()  # type: ignore[arg-type]


def _replace_deform_convs(module: nn.Module) -> None:
    for name, child in module.named_children():
        # Comparing class names avoids importing torchvision, and skips subclasses, which may override `forward`.
        if (type(child).__module__, type(child).__name__) == ("torchvision.ops.deform_conv", "DeformConv2d"):
            setattr(module, name, PluginDeformConv2d(child))
        else:
            _replace_deform_convs(child)


class CustomDetector(nn.Module):
    """Wraps a copy of `module`, in fp32 on the CPU.

    Raises:
        CheckpointError: if `module(pixels, sizes)` does not return valid boxes, scores, labels and counts.
    """

    __jit_ignored_attributes__ = ("spec", "output_schema")

    def __init__(self, module: nn.Module, spec: DetectorSpec) -> None:
        super().__init__()
        self.spec, self.output_schema = spec, build_output_schema(uses_nms=True)
        self.module = copy.deepcopy(module).to("cpu", torch.float32)
        self.eval().requires_grad_(False)
        self._validate_outputs()
        _replace_deform_convs(self)

    def _validate_outputs(self) -> None:
        size = 8 * self.spec.input.pad_to
        pixels = torch.randint(256, (2, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        outputs = self.module(pixels, torch.full((2, 2), size))
        actual = [
            (list(output.shape), output.dtype) if isinstance(output, Tensor) else type(output) for output in outputs
        ]
        max_detections = outputs[1].shape[-1] if len(actual) == 4 and all(map(torch.is_tensor, outputs)) else 0
        expected = [
            ([2, max_detections, 4], torch.float32),
            ([2, max_detections], torch.float32),
            ([2, max_detections], torch.int64),
            ([2], torch.int64),
        ]
        if not max_detections or actual != expected:
            raise CheckpointError(
                "the module must return float32 boxes [N, K, 4] and scores [N, K], and int64 labels [N, K] and"
                f" counts [N]; for N = 2 it returned {actual}"
            )
        labels, label_count = outputs[2][torch.arange(max_detections) < outputs[3][:, None]], len(self.spec.labels)
        if len(invalid_labels := labels[(labels < 0) | (labels >= label_count)]):
            raise CheckpointError(f"the module returned label {invalid_labels[0]}, but {label_count} labels are named")

    def forward(self, pixels: Tensor, sizes: Tensor) -> list[Tensor]:
        boxes, scores, labels, counts = self.module(pixels, sizes)
        return [boxes, scores, labels, counts]
