"""Simulates fp16 and bf16 inference in fp32, because most CPUs run those types many times more slowly."""

import copy

import torch
from torch import Tensor, nn

from deformserve.models.detector import Detector

_LAYER_TYPES = nn.Conv2d, nn.Linear, nn.LayerNorm, nn.GroupNorm


def simulate_precision(detector: Detector, dtype: torch.dtype) -> Detector:
    """Return a copy of the fp32 `detector` that rounds its weights, and each layer's input and output, to `dtype`.

    A layer accumulates in fp32, as a half-precision kernel does, and a value beyond the range of `dtype` overflows.
    """

    def round_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).float()

    simulated = copy.deepcopy(detector)
    for weight in simulated.parameters():
        weight.data = round_tensor(weight.data)
    for layer in simulated.modules():
        if isinstance(layer, _LAYER_TYPES):
            layer.register_forward_pre_hook(lambda _, inputs: (round_tensor(inputs[0]), *inputs[1:]))
            layer.register_forward_hook(lambda _, inputs, output: round_tensor(output))
    return simulated
