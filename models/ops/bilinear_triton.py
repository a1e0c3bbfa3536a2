# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton interprets a kernel's annotations, so only compile-time constants are annotated.
"""Bilinear sampling of a channels-last feature map, for use inside Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def _find_neighbors(position, size):
    """Return the two cells around each position, and their interpolation weights: 0 for a cell out of bounds."""
    floor = tl.floor(position)
    high_weight = position - floor
    low = tl.minimum(tl.maximum(floor, -2.0), size.to(tl.float32)).to(tl.int32)
    high = low + 1
    # A multiplication, unlike `tl.where`, propagates a NaN position to the result.
    low_weight = (1.0 - high_weight) * ((low >= 0) & (low < size)).to(tl.float32)
    high_weight = high_weight * ((high >= 0) & (high < size)).to(tl.float32)
    return tl.minimum(tl.maximum(low, 0), size - 1), tl.minimum(tl.maximum(high, 0), size - 1), low_weight, high_weight


@triton.jit
def sample_bilinear(map_pointers, y, x, weight, channels, height, width, CHANNELS: tl.constexpr):
    """Return samples [points, channels] times `weight`, in the feature map's dtype.

    Args:
        map_pointers: [points], the address of each point's feature map [height, width, CHANNELS].
        y, x: fp32 [points], in cells.
        channels: the indices of the channels to read.
    """
    top, bottom, top_weight, bottom_weight = _find_neighbors(y, height)
    left, right, left_weight, right_weight = _find_neighbors(x, width)
    top_weight, bottom_weight = top_weight * weight, bottom_weight * weight
    dtype = map_pointers.dtype.element_ty
    base = map_pointers[:, None] + channels[None, :]
    total = tl.load(base + ((top * width + left) * CHANNELS)[:, None]) * (top_weight * left_weight).to(dtype)[:, None]
    total += (
        tl.load(base + ((top * width + right) * CHANNELS)[:, None]) * (top_weight * right_weight).to(dtype)[:, None]
    )
    total += (
        tl.load(base + ((bottom * width + left) * CHANNELS)[:, None]) * (bottom_weight * left_weight).to(dtype)[:, None]
    )
    total += (
        tl.load(base + ((bottom * width + right) * CHANNELS)[:, None])
        * (bottom_weight * right_weight).to(dtype)[:, None]
    )
    return total


def compute_channel_block_size(channel_count: int, max_size: int) -> int:
    """Return the largest power of two, up to `max_size`, that divides `channel_count`, so that loads need no mask."""
    return min(channel_count & -channel_count, max_size)
