"""Runs each region through the multilayer perceptron of its pyramid level, as deformable RoI pooling on an FPN does."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deformserve.models.ops.plugin import register_operator


def run_level_mlps(input: Tensor, levels: Tensor, parameters: list[Tensor], level_count: int) -> Tensor:
    """Apply linear layers, with a ReLU between each two, to each region.

    Args:
        input: [N, R, D].
        levels: int64 [N, R], the index of each region's MLP.
        parameters: the weight and the bias of each layer, by level and then by layer. All MLPs have the same shapes.
        level_count: the number of MLPs.

    Returns:
        [N, R, outputs].
    """
    if level_count == 1:
        return _run_mlp(input, parameters)
    output: Tensor = torch.ops.deformserve.run_level_mlps(input, levels, parameters, level_count)
    return output


def _run_mlp(x: Tensor, parameters: list[Tensor]) -> Tensor:
    for index in range(0, len(parameters), 2):
        x = F.linear(x.relu() if index > 0 else x, parameters[index], parameters[index + 1])
    return x


def _allocate_output(input: Tensor, levels: Tensor, parameters: list[Tensor], level_count: int) -> Tensor:
    if input.dim() != 3 or levels.shape != input.shape[:2]:
        raise ValueError(f"expected input [N, R, D] and levels [N, R], got {tuple(input.shape)}, {tuple(levels.shape)}")
    if level_count < 1 or not parameters or len(parameters) % (2 * level_count):
        raise ValueError(
            f"expected a weight and a bias for each layer of {level_count} levels, got {len(parameters)} parameters"
        )
    return input.new_empty(*levels.shape, parameters[-1].shape[0])


def _split_parameters(parameters: list[Tensor], level_count: int, dtype: torch.dtype) -> list[list[Tensor]]:
    """Return each level's parameters in `dtype`, because autocast does not apply in the backward pass."""
    count = len(parameters) // level_count
    return [
        [tensor.to(dtype) for tensor in parameters[start : start + count]] for start in range(0, len(parameters), count)
    ]


def _run_reference(input: Tensor, levels: Tensor, parameters: list[Tensor], level_count: int) -> Tensor:
    output = _allocate_output(input, levels, parameters, level_count)
    for level, level_parameters in enumerate(_split_parameters(parameters, level_count, input.dtype)):
        roi_mask = levels.clamp(0, level_count - 1) == level
        output[roi_mask] = _run_mlp(input[roi_mask], level_parameters).to(output.dtype)
    return output


def _run_without_synchronization(input: Tensor, levels: Tensor, parameters: list[Tensor], level_count: int) -> Tensor:
    """Run every MLP on every region, because a CUDA graph cannot have shapes that depend on `levels`."""
    output = _allocate_output(input, levels, parameters, level_count)
    for level, level_parameters in enumerate(_split_parameters(parameters, level_count, input.dtype)):
        predictions = _run_mlp(input, level_parameters).to(output.dtype)
        output = torch.where(levels[:, :, None] >= level, predictions, output) if level else predictions
    return output


register_operator(
    "run_level_mlps(Tensor input, Tensor levels, Tensor[] parameters, int level_count) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_without_synchronization,
    allocate_output=_allocate_output,
)
