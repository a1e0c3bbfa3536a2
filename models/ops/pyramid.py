"""Spatial pyramid pooling (He et al. 2014)."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from deformserve.models.ops.plugin import register_operator

# The batch is pooled in chunks, so that the partial results stay in the CPU cache.
_CHUNK_ELEMENTS = 1 << 21


def spatial_pyramid_pool(input: Tensor, levels: list[int]) -> Tensor:
    """Max-pool feature maps of any size into n x n bins for each level n, and concatenate the levels.

    Bin i spans `floor(i * size / n)` to `ceil((i + 1) * size / n)`.

    Args:
        input: [N, C, H, W]; channels last is the fastest layout.
        levels: the number of bins per side, n, of each pyramid level.

    Returns:
        [N, C * sum(n * n)], ordered by level, then channel, then row, then column.
    """
    pooled: Tensor = torch.ops.deformserve.spatial_pyramid_pool(input, levels)
    return pooled


def plan_pooling_order(levels: list[int]) -> dict[int, int | None]:
    """Map each level, finest first, to a finer level that it can be pooled from, or to None for the feature map.

    If n divides m, a bin of level n is exactly a block of level m's bins, for any size of feature map.
    """
    return {
        level: min((finer for finer in levels if finer > level and finer % level == 0), default=None)
        for level in sorted(levels, reverse=True)
    }


def compute_pooled_length(input: Tensor, levels: list[int]) -> int:
    """Validate `input` [N, C, H, W] and `levels`, and return the length of one output row, C * sum(n * n)."""
    if input.dim() != 4 or input.shape[2] < 1 or input.shape[3] < 1:
        raise ValueError(f"input must have shape [N, C, H, W] with positive H and W, got {tuple(input.shape)}")
    if not levels or min(levels) < 1:
        raise ValueError(f"levels must be one or more positive integers, got {levels}")
    return input.shape[1] * sum(level * level for level in levels)


def _allocate_output(input: Tensor, levels: list[int]) -> Tensor:
    return input.new_empty(input.shape[0], compute_pooled_length(input, levels))


def _max_pool_axis(features: Tensor, bin_count: int, axis: int) -> Tensor:
    """Pool `axis` into `bin_count` bins. `amax` is faster than torch's pooling operators, which also find indices."""
    size = features.shape[axis]
    if size % bin_count == 0:
        blocks = torch.unflatten(features, axis, (bin_count, size // bin_count))
        # On an axis of a few cells, the overhead of a reduction dominates.
        return reduce(torch.maximum, blocks.unbind(axis + 1)) if size <= 4 * bin_count else blocks.amax(axis + 1)
    spans = ((index * size // bin_count, -(-(index + 1) * size // bin_count)) for index in range(bin_count))
    return torch.stack([features.narrow(axis, start, end - start).amax(axis) for start, end in spans], axis)


def _max_pool_level(features: Tensor, level: int) -> Tensor:
    """Pool `features` [N, H, W, C] into [N, level, level, C]."""
    return _max_pool_axis(_max_pool_axis(features, level, 1), level, 2)


def fill_pyramid(output: Tensor, levels: list[int], pool_level: Callable[[int], Tensor]) -> None:
    """Write every level to `output` [N, C * sum(n * n)].

    Args:
        pool_level: returns level n as [N, n, n, C]. It is called only if n cannot be pooled from a finer level.
    """
    pooled: dict[int, Tensor] = {}
    for level, finer_level in plan_pooling_order(levels).items():
        pooled[level] = pool_level(level) if finer_level is None else _max_pool_level(pooled[finer_level], level)
    start = 0
    for level in levels:
        planes = pooled[level].permute(0, 3, 1, 2)
        output[:, start : (start := start + planes.shape[1:].numel())].view(planes.shape).copy_(planes)


def _run_reference(input: Tensor, levels: list[int]) -> Tensor:
    output = _allocate_output(input, levels)
    chunk_size = max(1, _CHUNK_ELEMENTS // max(1, input.shape[1:].numel()))
    for start in range(0, len(input), chunk_size):
        chunk = slice(start, start + chunk_size)
        fill_pyramid(output[chunk], levels, partial(_max_pool_level, input[chunk].permute(0, 2, 3, 1)))
    return output


def _run_triton(input: Tensor, levels: list[int]) -> Tensor:
    from deformserve.models.ops import pyramid_triton

    output = _allocate_output(input, levels)
    pyramid_triton.pool_pyramid(input, None, levels, output)
    return output


register_operator(
    "spatial_pyramid_pool(Tensor input, int[] levels) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
