"""RoI pooling in torch operators. A bin's samples form a grid, so its weights are the outer product of two axes'."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deformserve.models.ops.bilinear import get_coordinate_dtype

# Bounds the memory of one chunk's indices and weights.
_MAX_CHUNK_READS = 1 << 22
# Upper bound on samples per bin side. It limits the run time for bins with out-of-range coordinates.
MAX_SAMPLES_PER_SIDE = 1024


def _compute_axis_weights(
    start: Tensor, end: Tensor, map_size: int, sample_count: int, max_span: int, is_dcn_v1: bool
) -> tuple[Tensor, Tensor]:
    """Return cells and weights [bins, reads] on one axis, for bins whose samples touch at most `max_span` cells."""
    sample_steps = torch.arange(sample_count, device=start.device, dtype=start.dtype) + (0 if is_dcn_v1 else 0.5)
    position = torch.lerp(start[:, None], end[:, None], sample_steps / max(sample_count, 1))
    margin = 0.5 if is_dcn_v1 else 1
    weight = ((position >= -margin) & (position <= map_size - 1 + margin)).to(position.dtype)
    weight /= weight.sum(1, keepdim=True).clamp(min=1) if is_dcn_v1 else sample_count
    position = position.clamp(0, map_size - 1)
    # A NaN coordinate must give a NaN mean through its weights, and never an out-of-bounds index.
    low = position.detach().nan_to_num().floor()
    high_weight = (position - low) * weight
    cells, weights = torch.cat([low, low + 1], 1).long(), torch.cat([weight - high_weight, high_weight], 1)
    if max_span < 2 * sample_count:
        # Samples less than a cell apart have neighbors in common. Summing their weights reads each cell once.
        first_cell = cells.amin(1, keepdim=True)
        weights = weights.new_zeros(len(cells), max_span).scatter_add(
            1, (cells - first_cell).clamp(max=max_span - 1), weights
        )
        cells = first_cell + torch.arange(max_span, device=cells.device)
    return cells.clamp(max=map_size - 1), weights


def compute_bin_means(
    features: Tensor,
    output_channels: int,
    bins: Tensor,
    batch_indices: Tensor,
    channel_groups: Tensor,
    spatial_scale: float,
    sampling_ratio: int,
    is_dcn_v1: bool,
) -> Tensor:
    """Average the bilinear samples in each bin.

    Args:
        features: [N, C, H, W], where C is a multiple of `output_channels`.
        bins: [B, 4] as x1, y1, x2, y2 in pixels.
        batch_indices: [B], the image that each bin reads.
        channel_groups: [B], the group of `output_channels` consecutive channels that each bin reads.
        spatial_scale: cells per pixel.
        sampling_ratio: samples per bin side. 0 means one for each cell that the side spans.
        is_dcn_v1: whether to sample as Dai et al. do, instead of as RoIAlign does.

    Returns:
        [B, output_channels].
    """
    _, channel_count, height, width = features.shape
    table = features.permute(0, 2, 3, 1).reshape(-1, output_channels).contiguous()
    column_stride = channel_count // output_channels
    origins = batch_indices * (height * width * column_stride) + channel_groups
    corners = bins.to(get_coordinate_dtype(features)) * spatial_scale - 0.5

    def pool_chunk(bin_indices: Tensor | slice, sample_counts: list[int], max_spans: list[int]) -> Tensor:
        left, top, right, bottom = corners[bin_indices].unbind(1)
        x, x_weights = _compute_axis_weights(left, right, width, sample_counts[0], max_spans[0], is_dcn_v1)
        y, y_weights = _compute_axis_weights(top, bottom, height, sample_counts[1], max_spans[1], is_dcn_v1)
        indices = (origins[bin_indices, None] + y * (width * column_stride))[:, :, None] + (x * column_stride)[:, None]
        weights = (y_weights[:, :, None] * x_weights[:, None]).to(table.dtype)
        return F.embedding_bag(indices.flatten(1), table, mode="sum", per_sample_weights=weights.flatten(1))

    if 0 < sampling_ratio <= 2 and 0 < len(bins) * 4 * sampling_ratio**2 <= _MAX_CHUNK_READS:
        return pool_chunk(slice(None), [sampling_ratio] * 2, [2 * sampling_ratio] * 2)
    # Bins that span the same number of cells form a bucket, and are pooled together.
    bin_sizes = (corners[:, 2:] - corners[:, :2]).detach().nan_to_num(1)
    if sampling_ratio:
        spans = (
            (bin_sizes.abs() * ((sampling_ratio - 1) / sampling_ratio)).ceil().clamp(max=2 * sampling_ratio - 2).long()
        )
    else:
        spans = bin_sizes.ceil().clamp(0, MAX_SAMPLES_PER_SIDE).long()
    radix = max(MAX_SAMPLES_PER_SIDE, 2 * sampling_ratio) + 1
    bucket_keys, order = (spans[:, 0] * radix + spans[:, 1]).sort()
    bucket_keys, bucket_sizes = bucket_keys.unique_consecutive(return_counts=True)
    # An empty slice of the table connects the result to autograd even if no bin reads the table.
    chunk_means = [table[:0]]
    for bucket_key, bin_indices in zip(bucket_keys.tolist(), order.split(bucket_sizes.tolist()), strict=True):
        bucket_spans = divmod(bucket_key, radix)
        sample_counts, max_spans = (
            [sampling_ratio or span for span in bucket_spans],
            [span + 2 for span in bucket_spans],
        )
        if 0 in sample_counts:
            chunk_means.append(table.new_zeros(len(bin_indices), output_channels))
            continue
        reads_per_bin = max(max_spans[0] * max_spans[1], 2 * sum(sample_counts))
        chunk_means += [
            pool_chunk(chunk, sample_counts, max_spans)
            for chunk in bin_indices.split(max(1, _MAX_CHUNK_READS // reads_per_bin))
        ]
    return torch.cat(chunk_means)[order.argsort()]
