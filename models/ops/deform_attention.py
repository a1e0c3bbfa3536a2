"""Multi-scale deformable attention (Zhu et al. 2021)."""

import torch
from torch import Tensor

from deformserve.models.ops.bilinear import BilinearTable, get_coordinate_dtype
from deformserve.models.ops.plugin import register_operator

# The indices and weights of this many samples of one level stay in the CPU cache.
_CHUNK_SAMPLES = 1 << 16


def ms_deform_attn(values: list[Tensor], points: Tensor, weights: Tensor) -> Tensor:
    """Sum weighted bilinear samples of every level, for each query and head. Values outside a level are zero.

    Args:
        values: [N, C, H, W] for each level; channels last is the fastest layout. Each head reads C / heads channels.
        points: fp32 [N, Q, heads, levels, P, 2] as (x, y). A level's outer edges are at 0 and 1.
        weights: fp32 [N, Q, heads, levels, P].

    Returns:
        [N, Q, C].
    """
    output: Tensor = torch.ops.deformserve.ms_deform_attn(values, points, weights)
    return output


def _allocate_output(values: list[Tensor], points: Tensor, weights: Tensor) -> Tensor:
    """Validate the arguments, which the kernels do not check, and return an uninitialized output."""
    if weights.dim() != 5 or points.shape != (*weights.shape, 2) or not 0 < len(values) == weights.shape[3]:
        raise ValueError(
            f"expected points [N, Q, heads, levels, P, 2] and weights [N, Q, heads, levels, P] with {len(values)}"
            f" levels, got {tuple(points.shape)} and {tuple(weights.shape)}"
        )
    if points.dtype != (coordinate_dtype := get_coordinate_dtype(values[0])):
        raise ValueError(f"points has dtype {points.dtype}, expected {coordinate_dtype}")
    batch_size, query_count, head_count, _, _ = weights.shape
    channel_count = values[0].shape[1]
    for level, value in enumerate(values):
        if value.dim() != 4 or value.shape[:2] != (batch_size, channel_count) or value.dtype != values[0].dtype:
            raise ValueError(
                f"values[{level}] is {value.dtype} {tuple(value.shape)},"
                f" expected {values[0].dtype} [{batch_size}, {channel_count}, H, W]"
            )
    if channel_count % head_count:
        raise ValueError(f"channel_count ({channel_count}) must be divisible by head_count ({head_count})")
    return values[0].new_empty((batch_size, query_count, channel_count))


def _run_reference(values: list[Tensor], points: Tensor, weights: Tensor) -> Tensor:
    output = _allocate_output(values, points, weights)
    batch_size, query_count, head_count, _, point_count = weights.shape
    tables = [BilinearTable(value, head_count) for value in values]
    chunk_size = max(1, _CHUNK_SAMPLES // max(1, batch_size * head_count * point_count))
    for start in range(0, query_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        total = points.new_zeros(output[:, chunk].shape)
        for level, (value, table) in enumerate(zip(values, tables, strict=True)):
            x, y = points[:, chunk, :, level].unbind(4)
            neighbors = table.locate_samples(
                y * value.shape[2] - 0.5, x * value.shape[3] - 0.5, weights[:, chunk, :, level].contiguous()
            )
            total += table.read_samples(*neighbors, point_count).view_as(total)
        output[:, chunk] = total
    return output


def _run_triton(values: list[Tensor], points: Tensor, weights: Tensor) -> Tensor:
    from deformserve.models.ops import deform_attention_triton

    output = _allocate_output(values, points, weights)
    deform_attention_triton.sum_samples(values, points, weights, output)
    return output


register_operator(
    "ms_deform_attn(Tensor[] values, Tensor points, Tensor weights) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
