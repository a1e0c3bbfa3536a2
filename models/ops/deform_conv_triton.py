# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Deformable convolution's two Triton kernels.

`run_fused_conv` samples directly into a matrix product. `gather_samples` stores the samples for cuBLAS, which is
faster when there are so many output channels that the fused kernel would compute each sample more than once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deformserve.models.ops.bilinear_triton import compute_channel_block_size, sample_bilinear

# Triton would recompile whenever one of these became 1 or a multiple of 16.
_UNSPECIALIZED_PARAMETERS = [
    *("position_count", "height", "width", "output_height", "output_width"),
    *("offset_batch_stride", "offset_channel_stride", "offset_cell_stride"),
    *("mask_batch_stride", "mask_channel_stride", "mask_cell_stride"),
]


@triton.jit
def _sample_tap(
    input, offset, mask, position, tap, channels, offset_group, height, width, output_height, output_width,
    offset_batch_stride, offset_channel_stride, offset_cell_stride,
    mask_batch_stride, mask_channel_stride, mask_cell_stride,
    CHANNELS: tl.constexpr, GEOMETRY: tl.constexpr,
):  # fmt: skip
    """Return the samples [positions, channels] of one tap.

    GEOMETRY is the kernel size, stride, padding and dilation, each as (y, x).
    """
    batch_index = (position // (output_height * output_width)).to(tl.int64)
    cell = position % (output_height * output_width)
    plane = offset_group * (GEOMETRY[0] * GEOMETRY[1]) + tap
    dy_pointers = (
        offset + batch_index * offset_batch_stride + cell * offset_cell_stride + 2 * plane * offset_channel_stride
    )
    y = (
        (cell // output_width) * GEOMETRY[2]
        - GEOMETRY[4]
        + (tap // GEOMETRY[1]) * GEOMETRY[6]
        + tl.load(dy_pointers).to(tl.float32)
    )
    x = (cell % output_width) * GEOMETRY[3] - GEOMETRY[5] + (tap % GEOMETRY[1]) * GEOMETRY[7]
    x += tl.load(dy_pointers + offset_channel_stride).to(tl.float32)
    modulation = 1.0
    if mask is not None:
        modulation = tl.load(
            mask + batch_index * mask_batch_stride + cell * mask_cell_stride + plane * mask_channel_stride
        ).to(tl.float32)
    return sample_bilinear(
        input + batch_index * height * width * CHANNELS, y, x, modulation, channels, height, width, CHANNELS
    )


@triton.jit(do_not_specialize=_UNSPECIALIZED_PARAMETERS)
def _gather_samples_kernel(
    output, input, offset, mask, position_count, height, width, output_height, output_width,
    offset_batch_stride, offset_channel_stride, offset_cell_stride,
    mask_batch_stride, mask_channel_stride, mask_cell_stride,
    CHANNELS: tl.constexpr, GROUP_CHANNELS: tl.constexpr, GEOMETRY: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    # Lanes past the end repeat the last position, so that no load needs a mask.
    position = tl.minimum(tl.program_id(0) * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS), position_count - 1)
    first_channel = tl.program_id(1) * BLOCK_CHANNELS
    channels = first_channel + tl.arange(0, BLOCK_CHANNELS)
    tap_count: tl.constexpr = GEOMETRY[0] * GEOMETRY[1]
    for tap in range(tap_count):
        samples = _sample_tap(
            input, offset, mask, position, tap, channels, first_channel // GROUP_CHANNELS,
            height, width, output_height, output_width,
            offset_batch_stride, offset_channel_stride, offset_cell_stride,
            mask_batch_stride, mask_channel_stride, mask_cell_stride, CHANNELS, GEOMETRY,
        )  # fmt: skip
        tl.store(output + ((position.to(tl.int64) * tap_count + tap) * CHANNELS)[:, None] + channels[None, :], samples)


@triton.jit(do_not_specialize=_UNSPECIALIZED_PARAMETERS)
def _fused_conv_kernel(
    output, weight, bias, input, offset, mask, position_count, height, width, output_height, output_width,
    offset_batch_stride, offset_channel_stride, offset_cell_stride,
    mask_batch_stride, mask_channel_stride, mask_cell_stride,
    CHANNELS: tl.constexpr, GROUP_CHANNELS: tl.constexpr, GEOMETRY: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, OUTPUT_CHANNELS: tl.constexpr,
):  # fmt: skip
    position = tl.minimum(tl.program_id(0) * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS), position_count - 1)
    output_channels = tl.arange(0, OUTPUT_CHANNELS)
    tap_count: tl.constexpr = GEOMETRY[0] * GEOMETRY[1]
    accumulator = tl.zeros((BLOCK_POSITIONS, OUTPUT_CHANNELS), tl.float32)
    for step in range(tap_count * CHANNELS // BLOCK_CHANNELS):
        tap, first_channel = step % tap_count, step // tap_count * BLOCK_CHANNELS
        channels = first_channel + tl.arange(0, BLOCK_CHANNELS)
        samples = _sample_tap(
            input, offset, mask, position, tap, channels, first_channel // GROUP_CHANNELS,
            height, width, output_height, output_width,
            offset_batch_stride, offset_channel_stride, offset_cell_stride,
            mask_batch_stride, mask_channel_stride, mask_cell_stride, CHANNELS, GEOMETRY,
        )  # fmt: skip
        filters = tl.load(weight + (output_channels[None, :] * tap_count + tap) * CHANNELS + channels[:, None])
        accumulator = tl.dot(samples, filters, accumulator)
    if bias is not None:
        accumulator += tl.load(bias + output_channels).to(tl.float32)[None, :]
    tl.store(
        output + position.to(tl.int64)[:, None] * OUTPUT_CHANNELS + output_channels[None, :],
        accumulator.to(output.dtype.element_ty),
    )


class Tile(NamedTuple):
    """The block that one program computes, and its launch options."""

    position_count: int
    max_channels: int
    num_warps: int
    num_stages: int = 1


# Keyed by the number of output channels.
_FUSED_TILES = {16: Tile(64, 64, 4), 32: Tile(64, 64, 4), 64: Tile(64, 64, 4), 128: Tile(64, 64, 4)}
_GATHER_TILE = Tile(16, 128, 4)


def select_fused_tile(input: Tensor, offset: Tensor, weight: Tensor) -> Tile | None:
    """Return the fused kernel's tile, or None if that kernel does not support the arguments or is slower."""
    output_channels, channel_count, kernel_height, kernel_width = weight.shape
    group_channels = channel_count * 2 * kernel_height * kernel_width // offset.shape[1]
    if input.element_size() != 2 or channel_count != input.shape[1] or group_channels % 16:
        return None
    # Before Ampere, Triton multiplies without tensor cores and spills kilobytes per thread. cuBLAS does neither.
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        return None
    return _FUSED_TILES.get(output_channels)


def _prepare_launch(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, geometry: tuple[int, ...], tile: Tile
) -> tuple[tuple[int, int], tuple[object, ...]]:
    """Return the launch grid (position blocks, channel blocks), and the arguments that both kernels take."""
    batch_size, channel_count, height, width = input.shape
    _, offset_channels, output_height, output_width = offset.shape
    _, _, kernel_height, kernel_width = weight.shape
    group_channels = channel_count * 2 * kernel_height * kernel_width // offset_channels
    block_channels = compute_channel_block_size(group_channels, tile.max_channels)
    position_count = batch_size * output_height * output_width
    offset = offset.flatten(2)
    mask = None if mask is None else mask.flatten(2)
    return (-(-position_count // tile.position_count), channel_count // block_channels), (
        input.contiguous(memory_format=torch.channels_last), offset, mask,
        position_count, height, width, output_height, output_width,
        *offset.stride(), *((0, 0, 0) if mask is None else mask.stride()),
        channel_count, group_channels, (kernel_height, kernel_width, *geometry), tile.position_count, block_channels,
    )  # fmt: skip


def gather_samples(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    tile: Tile = _GATHER_TILE,
) -> Tensor:
    """Return the modulated samples [N * H' * W', taps, C], for the arguments of `deform_conv2d`."""
    grid, arguments = _prepare_launch(input, offset, mask, weight, (*stride, *padding, *dilation), tile)
    batch_size, _, output_height, output_width = offset.shape
    samples = input.new_empty(
        batch_size * output_height * output_width, weight.shape[2] * weight.shape[3], input.shape[1]
    )
    _gather_samples_kernel[grid](samples, *arguments, num_warps=tile.num_warps, num_stages=tile.num_stages)
    return samples


def run_fused_conv(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    output: Tensor,
    tile: Tile,
) -> None:
    """Write the result of `deform_conv2d` to `output` [N, C', H', W'], which is channels last."""
    grid, arguments = _prepare_launch(input, offset, mask, weight, (*stride, *padding, *dilation), tile)
    weight = weight.contiguous(memory_format=torch.channels_last)
    bias = None if bias is None else bias.contiguous()
    _fused_conv_kernel[grid[:1]](
        output, weight, bias, *arguments, weight.shape[0], num_warps=tile.num_warps, num_stages=tile.num_stages
    )
