"""Spatial pyramid pooling over windows of one feature map: SPP-net's detector (He et al. 2014).

A window or a range of cells is left, top, right, bottom in cells of the feature map, with both ends included.
"""

import torch
from torch import Tensor

from deformserve.models.ops.plugin import register_operator
from deformserve.models.ops.pyramid import compute_pooled_length, fill_pyramid


def map_windows(boxes: Tensor, stride: int, maps: Tensor) -> Tensor:
    """Map boxes onto a feature map by the paper's rule.

    Args:
        boxes: [N, R, 4] as x1, y1, x2, y2 in pixels.
        stride: pixels per cell.
        maps: [N, C, H, W]. Only its size is read.

    Returns:
        int64 windows [N, R, 4], each within the feature map and with at least one cell.
    """
    first, last = (boxes[:, :, :2] / stride).floor().long() + 1, (boxes[:, :, 2:] / stride).ceil().long() - 1
    left, top = first[:, :, 0].clamp(0, maps.shape[3] - 1), first[:, :, 1].clamp(0, maps.shape[2] - 1)
    right, bottom = last[:, :, 0].clamp(0, maps.shape[3] - 1), last[:, :, 1].clamp(0, maps.shape[2] - 1)
    return torch.stack([left, top, torch.maximum(left, right), torch.maximum(top, bottom)], 2)


def map_cells_to_pixels(cells: Tensor, stride: int) -> Tensor:
    """Return the boxes in pixels that `map_windows` maps to `cells` [..., 4].

    In a padded backbone, cell p is centered on pixel p * stride.
    """
    return torch.cat([cells[..., :2].float() - 0.5, cells[..., 2:].float() + 0.5], -1) * stride


def compute_pyramid_cells(windows: Tensor, level: int) -> Tensor:
    """Return the cell ranges [N, R, level * level, 4] of the bins of `windows` [N, R, 4], in row-major order."""
    bin_index = torch.arange(level * level, device=windows.device)
    bin_xy = torch.stack([bin_index % level, bin_index // level], 1)
    start = windows[:, :, None, :2]
    size = windows[:, :, None, 2:] - start + 1
    return torch.cat([start + bin_xy * size // level, start + ((bin_xy + 1) * size - 1) // level], 3)


def pool_windows(input: Tensor, windows: Tensor, levels: list[int]) -> Tensor:
    """Apply `spatial_pyramid_pool` to each window.

    Args:
        input: [N, C, H, W].
        windows: int64 [N, R, 4]. They must lie within the feature map, as those of `map_windows` do.
        levels: the number of bins per side, n, of each pyramid level.

    Returns:
        [N * R, C * sum(n * n)].
    """
    pooled: Tensor = torch.ops.deformserve.pool_windows(input, windows, levels)
    return pooled


def _allocate_output(input: Tensor, windows: Tensor, levels: list[int]) -> Tensor:
    if windows.dim() != 3 or windows.shape[::2] != (input.shape[0], 4) or windows.dtype != torch.int64:
        raise ValueError(f"windows must be int64 [{input.shape[0]}, R, 4], got {windows.dtype} {tuple(windows.shape)}")
    return input.new_empty(windows.shape[0] * windows.shape[1], compute_pooled_length(input, levels))


def _compute_range_maxima(input: Tensor, ranges: Tensor) -> Tensor:
    """Return the maxima [N * B, C] of `input` [N, C, H, W] over the cell `ranges` [N, B, 4].

    A sparse table holds the maximum of every block of one size, whose sides are powers of two. Four such blocks cover
    any range of up to twice that size, so the cost of a range does not depend on its size.
    """
    batch_indices = torch.arange(len(ranges), device=ranges.device).repeat_interleave(ranges.shape[1])
    left, top, right, bottom = ranges.flatten(0, 1).unbind(1)
    log_widths, log_heights = (
        (last - first + 1).float().log2().long() for first, last in ((left, right), (top, bottom))
    )

    def double_block_size(table: Tensor, axis: int, log_size: int) -> Tensor:
        half = 1 << log_size >> 1
        length = table.shape[axis] - half
        return torch.maximum(table.narrow(axis, 0, length), table.narrow(axis, half, length)) if log_size else table

    maxima, range_indices, strips = [], [], input.permute(0, 2, 3, 1).contiguous()
    for log_height in range(int(log_heights.max()) + 1):
        blocks = strips = double_block_size(strips, 1, log_height)
        for log_width in range(int(log_widths.where(log_heights == log_height, -1).max()) + 1):
            blocks = double_block_size(blocks, 2, log_width)
            range_indices.append(indices := ((log_heights == log_height) & (log_widths == log_width)).nonzero()[:, 0])
            table, first_rows = blocks.flatten(0, 2), batch_indices[indices] * blocks.shape[1]
            top_left, top_right, bottom_left, bottom_right = (
                table.index_select(0, (first_rows + y) * blocks.shape[2] + x)
                for y in (top[indices], bottom[indices] + 1 - (1 << log_height))
                for x in (left[indices], right[indices] + 1 - (1 << log_width))
            )
            maxima.append(torch.maximum(torch.maximum(top_left, top_right), torch.maximum(bottom_left, bottom_right)))
    return torch.cat(maxima).index_select(0, torch.cat(range_indices).argsort())


def _run_reference(input: Tensor, windows: Tensor, levels: list[int]) -> Tensor:
    output = _allocate_output(input, windows, levels)

    def pool_level(level: int) -> Tensor:
        ranges = compute_pyramid_cells(windows, level).flatten(1, 2)
        return _compute_range_maxima(input, ranges).view(len(output), level, level, -1)

    if len(output):
        fill_pyramid(output, levels, pool_level)
    return output


def _run_triton(input: Tensor, windows: Tensor, levels: list[int]) -> Tensor:
    from deformserve.models.ops import pyramid_triton

    output = _allocate_output(input, windows, levels)
    pyramid_triton.pool_pyramid(input, windows, levels, output)
    return output


register_operator(
    "pool_windows(Tensor input, Tensor windows, int[] levels) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
