# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Multi-scale deformable attention's Triton kernel, launched once for each level."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deformserve.models.ops.bilinear_triton import compute_channel_block_size, sample_bilinear

_BLOCK_ELEMENTS = 1024


@triton.jit(do_not_specialize=["level", "row_count", "rows_per_image", "height", "width"])
def _sum_samples_kernel(
    output, partial_sums, value, points, weights, level, row_count, rows_per_image, height, width,
    HEADS: tl.constexpr, HEAD_CHANNELS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """A row is one head of one query."""
    unclamped_rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(unclamped_rows, row_count - 1)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    map_pointers = value + (rows // rows_per_image * height * width * HEADS + rows % HEADS) * HEAD_CHANNELS
    element_indices = rows[:, None] * HEAD_CHANNELS + channels[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    if partial_sums is not None:
        total += tl.load(partial_sums + element_indices)
    for point in range(POINTS):
        sample_indices = (rows * LEVELS + level) * POINTS + point
        x = tl.load(points + 2 * sample_indices) * width - 0.5
        y = tl.load(points + 2 * sample_indices + 1) * height - 0.5
        weight = tl.load(weights + sample_indices).to(tl.float32)
        samples = sample_bilinear(map_pointers, y, x, weight, channels, height, width, HEADS * HEAD_CHANNELS)
        total += samples.to(tl.float32)
    tl.store(output + element_indices, total.to(output.dtype.element_ty), mask=(unclamped_rows < row_count)[:, None])


def sum_samples(values: list[Tensor], points: Tensor, weights: Tensor, output: Tensor) -> None:
    """Write `ms_deform_attn(values, points, weights)` to the contiguous `output`."""
    batch_size, query_count, head_count, level_count, point_count = weights.shape
    head_channels, row_count = output.shape[2] // head_count, batch_size * query_count * head_count
    block_channels = compute_channel_block_size(head_channels, 64)
    block_rows = min(_BLOCK_ELEMENTS // block_channels, 128)
    points, weights = points.contiguous(), weights.contiguous()
    partial_sums = torch.empty_like(output, dtype=torch.float32)
    for level, value in enumerate(values):
        _sum_samples_kernel[triton.cdiv(row_count, block_rows), head_channels // block_channels](
            output if level == level_count - 1 else partial_sums, partial_sums if level else None,
            value.permute(0, 2, 3, 1).contiguous(), points, weights,
            level, row_count, query_count * head_count, *value.shape[2:],
            head_count, head_channels, level_count, point_count, block_rows, block_channels,
        )  # fmt: skip
