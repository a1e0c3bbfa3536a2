# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Spatial pyramid pooling's Triton kernel: every level in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deformserve.models.ops.bilinear_triton import compute_channel_block_size


@triton.jit
def _pool_level(output, window, channels, height, width, row_stride, CHANNELS: tl.constexpr, LEVEL: tl.constexpr):
    """Pool all bins of one level in parallel. A bin that is smaller than the largest rereads its last cell."""
    bin_index = tl.arange(0, 1 << (LEVEL * LEVEL - 1).bit_length())
    row, column = tl.minimum(bin_index // LEVEL, LEVEL - 1), bin_index % LEVEL
    top, bottom = row * height // LEVEL, ((row + 1) * height - 1) // LEVEL
    left, right = column * width // LEVEL, ((column + 1) * width - 1) // LEVEL
    maxima = tl.load(window + ((top * row_stride + left) * CHANNELS)[:, None] + channels[None, :]).to(tl.float32)
    max_bin_width = tl.max(right - left) + 1
    step = (tl.max(bottom - top) + 1) * max_bin_width - 1
    # Triton 3.6's interpreter does not accept a computed bound in `range`.
    while step > 0:
        cell = tl.minimum(top + step // max_bin_width, bottom) * row_stride + tl.minimum(
            left + step % max_bin_width, right
        )
        values = tl.load(window + (cell * CHANNELS)[:, None] + channels[None, :]).to(tl.float32)
        maxima = tl.maximum(maxima, values, propagate_nan=tl.PropagateNan.ALL)
        step -= 1
    output_pointers = output + channels[None, :] * (LEVEL * LEVEL) + bin_index[:, None]
    tl.store(output_pointers, maxima.to(output.dtype.element_ty), mask=(bin_index < LEVEL * LEVEL)[:, None])


@triton.jit
def _load_clamped_cell(pointer, min_cell, size):
    return tl.minimum(tl.maximum(tl.load(pointer).to(tl.int32), min_cell), size - 1)


@triton.jit(do_not_specialize=["windows_per_image", "height", "width"])
def _pool_pyramid_kernel(
    output, input, windows, windows_per_image, height, width,
    CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
    LEVELS: tl.constexpr, LEVEL_STARTS: tl.constexpr, LEVEL_COUNT: tl.constexpr,
):  # fmt: skip
    window_index = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    window = input + window_index // windows_per_image * height * width * CHANNELS
    window_height, window_width = height, width
    if windows is not None:
        # Clamping keeps an invalid window from reading outside the feature map.
        left, top = (
            _load_clamped_cell(windows + window_index * 4, 0, width),
            _load_clamped_cell(windows + window_index * 4 + 1, 0, height),
        )
        window_width = _load_clamped_cell(windows + window_index * 4 + 2, left, width) - left + 1
        window_height = _load_clamped_cell(windows + window_index * 4 + 3, top, height) - top + 1
        window += (top * width + left) * CHANNELS
    for level_index in tl.static_range(LEVEL_COUNT):
        if tl.program_id(2) == level_index:
            level_output = output + (window_index * LEVEL_STARTS[LEVEL_COUNT] + LEVEL_STARTS[level_index]) * CHANNELS
            _pool_level(
                level_output, window, channels, window_height, window_width, width, CHANNELS, LEVELS[level_index]
            )


def pool_pyramid(input: Tensor, windows: Tensor | None, levels: list[int], output: Tensor) -> None:
    """Pool each of `windows` [N, R, 4], or each whole feature map if it is None, into one row of `output`."""
    _, channel_count, height, width = input.shape
    block_channels = compute_channel_block_size(channel_count, 64)
    level_starts = tuple(sum(level * level for level in levels[:index]) for index in range(len(levels) + 1))
    _pool_pyramid_kernel[len(output), channel_count // block_channels, len(levels)](
        output, input.contiguous(memory_format=torch.channels_last),
        *((None, 1) if windows is None else (windows.contiguous(), windows.shape[1])), height, width,
        channel_count, block_channels, tuple(levels), level_starts, len(levels), num_warps=2,
    )  # fmt: skip
