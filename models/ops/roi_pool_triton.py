# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""RoI pooling's Triton kernel: one launch for each level."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from deformserve.models.ops.bilinear_triton import compute_channel_block_size, sample_bilinear
from deformserve.models.ops.bin_means import MAX_SAMPLES_PER_SIDE

_MAX_SAMPLES_PER_SIDE = tl.constexpr(MAX_SAMPLES_PER_SIDE)


@triton.jit
def _count_samples(start, end, level_mask, SAMPLING_RATIO: tl.constexpr):
    """Return each bin's number of samples on one axis, or 0 for a bin of another level."""
    sample_count = SAMPLING_RATIO
    if SAMPLING_RATIO == 0:
        sample_count = tl.minimum(tl.maximum(tl.ceil(end - start), 0.0), _MAX_SAMPLES_PER_SIDE).to(tl.int32)
    return tl.where(level_mask, sample_count, 0)


@triton.jit
def _locate_sample(start, end, sample_index, sample_count, map_size, IS_DCN_V1: tl.constexpr):
    """Return a sample's position on one axis, clamped to the feature map, and its weight: 1 if it is valid, else 0."""
    margin: tl.constexpr = 0.5 if IS_DCN_V1 else 1.0
    position = start + (end - start) * ((sample_index + (margin - 0.5)) / tl.maximum(sample_count, 1))
    weight = ((position >= -margin) & (position <= map_size - 1 + margin) & (sample_index < sample_count)).to(
        tl.float32
    )
    clamped = tl.minimum(tl.maximum(position, 0.0), map_size - 1.0)
    # The last term is zero, except that it propagates a NaN position.
    return clamped, weight + 0.0 * position


@triton.jit(do_not_specialize=["level", "bin_count", "rois_per_image", "height", "width"])
def _pool_bins_kernel(
    output, features, bins, levels, level, scale, bin_count, rois_per_image, height, width,
    CHANNELS: tl.constexpr, OUTPUT_CHANNELS: tl.constexpr, BINS_PER_ROI: tl.constexpr, GROUPS: tl.constexpr,
    SAMPLING_RATIO: tl.constexpr, IS_DCN_V1: tl.constexpr, BLOCK_BINS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    # Lanes past the end repeat the last bin, so that no load needs a mask.
    bin_index = tl.minimum(tl.program_id(0) * BLOCK_BINS + tl.arange(0, BLOCK_BINS), bin_count - 1)
    roi_index = bin_index // BINS_PER_ROI
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    map_pointers = features + (roi_index // rois_per_image).to(tl.int64) * height * width * CHANNELS
    if GROUPS > 0:
        map_pointers += (bin_index % BINS_PER_ROI * GROUPS + roi_index % GROUPS) * OUTPUT_CHANNELS
    level_mask = bin_index >= 0
    if levels is not None:
        level_mask = tl.load(levels + roi_index) == level
    corners = bins + bin_index.to(tl.int64) * 4
    left, top = tl.load(corners) * scale - 0.5, tl.load(corners + 1) * scale - 0.5
    right, bottom = tl.load(corners + 2) * scale - 0.5, tl.load(corners + 3) * scale - 0.5
    row_counts, column_counts = (
        _count_samples(top, bottom, level_mask, SAMPLING_RATIO),
        _count_samples(left, right, level_mask, SAMPLING_RATIO),
    )

    accumulator, sample_counts = tl.zeros((BLOCK_BINS, BLOCK_CHANNELS), tl.float32), tl.zeros((BLOCK_BINS,), tl.float32)
    max_columns = tl.max(column_counts)
    step = tl.max(row_counts) * max_columns - 1
    # Triton 3.6's interpreter does not accept a computed bound in `range`.
    while step >= 0:
        y, y_weight = _locate_sample(top, bottom, step // max_columns, row_counts, height, IS_DCN_V1)
        x, x_weight = _locate_sample(left, right, step % max_columns, column_counts, width, IS_DCN_V1)
        accumulator += sample_bilinear(map_pointers, y, x, y_weight * x_weight, channels, height, width, CHANNELS)
        sample_counts += y_weight * x_weight
        step -= 1
    if not IS_DCN_V1:
        sample_counts = (row_counts * column_counts).to(tl.float32)
    mean = (accumulator / tl.maximum(sample_counts, 1.0)[:, None]).to(output.dtype.element_ty)
    tl.store(
        output + bin_index.to(tl.int64)[:, None] * OUTPUT_CHANNELS + channels[None, :], mean, mask=level_mask[:, None]
    )


def pool_rois(
    feature_maps: list[Tensor],
    bins: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling_ratio: int,
    is_dcn_v1: bool,
    groups: int,
    output: Tensor,
) -> None:
    """Write the result of `pool_multilevel_bins` to `output` [N * R, C or D, rows, columns], which is channels last."""
    _, output_channels, rows, columns = output.shape
    bins, bin_count = bins.float().contiguous(), len(output) * rows * columns
    levels = None if levels is None else levels.clamp(0, len(feature_maps) - 1).contiguous()
    block_channels = compute_channel_block_size(output_channels, 128)
    block_bins = max(16, 128 // block_channels)
    for level, (features, scale) in enumerate(zip(feature_maps, scales, strict=True)):
        _, channel_count, height, width = features.shape
        _pool_bins_kernel[-(-bin_count // block_bins), output_channels // block_channels](
            output, features.contiguous(memory_format=torch.channels_last), bins, levels, level, scale,
            bin_count, bins.shape[1], height, width,
            channel_count, output_channels, rows * columns, groups, sampling_ratio, is_dcn_v1,
            block_bins, block_channels,
        )  # fmt: skip
