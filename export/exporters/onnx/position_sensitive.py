"""Position-sensitive RoI pooling in standard ONNX operators, in fp32.

R-FCN pools a million bins of one channel, and RoiAlign has a fixed cost for each bin, so this does not use it.
"""

from typing import Any

import numpy as np

from deformserve.export.exporters.onnx.builder import FLOAT, get_size, make_constant, make_range, reshape
from deformserve.export.exporters.onnx.roi_pool import split_channel_groups

# In GridSample's coordinates, which span -1 to 1. It prevents rounding from moving a sample on the margin outside it.
_MARGIN_EPSILON = 4e-7
# From this many channels in a bin, a matrix product with the whole map is faster than sampling each channel.
_MIN_DENSE_CHANNELS = 16


def _sum_samples_sparsely(op: Any, images: Any, positions: Any, sampling_ratio: int) -> Any:
    """Return [B, D, R] for `images` [B, D, H, W] and `positions` [B, R, 2 * sampling_ratio], with zero padding."""
    selectors = np.eye(2 * sampling_ratio).reshape(2, sampling_ratio, -1)
    pairs = [
        selectors[axis, step]
        for row, column in np.ndindex(sampling_ratio, sampling_ratio)
        for axis, step in ((0, column), (1, row))
    ]
    grid = op.MatMul(reshape(op, positions, -1, 2 * sampling_ratio), make_constant(op, np.transpose(pairs), np.float32))
    samples = op.GridSample(images, reshape(op, grid, op.Shape(positions, end=2), sampling_ratio**2, 2))
    return op.ReduceSum(samples, make_constant(op, [3]), keepdims=0)


def _sum_samples_densely(op: Any, images: Any, positions: Any) -> Any:
    """Compute `_sum_samples_sparsely` as a product with each bin's weights for every cell."""
    weights = []
    image_count, roi_count = get_size(op, positions, 0), get_size(op, positions, 1)
    planes = reshape(op, op.Transpose(positions, perm=[0, 2, 1]), image_count, -1, 1, roi_count)
    for axis, plane in zip((3, 2), op.Split(planes, axis=1, num_outputs=2, _outputs=2), strict=True):
        size = get_size(op, images, axis)
        centers = op.Add(reshape(op, op.Cast(make_range(op, size), to=FLOAT), -1, 1), 0.5)
        cells = op.Mul(op.Add(plane, 1.0), op.Mul(op.Cast(size, to=FLOAT), 0.5))
        tents = op.Relu(op.Sub(1.0, op.Abs(op.Sub(cells, centers))))
        weights.append(op.ReduceSum(tents, make_constant(op, [1])))
    cell_weights = op.Mul(weights[0], op.Transpose(weights[1], perm=[0, 2, 1, 3]))
    flat_images = reshape(op, images, op.Shape(images, end=2), -1)
    return op.MatMul(flat_images, reshape(op, cell_weights, image_count, -1, roi_count))


def pool_group_bins(
    op: Any,
    feature_map: Any,
    bins: Any,
    *,
    scale: float,
    sampling_ratio: int,
    is_dcn_v1: bool,
    group_count: int,
    channel_count: int,
) -> Any:
    """Compute `roi_pool.pool_multilevel_bins` for one feature map, with `sampling_ratio` and `group_count` above 0.

    Args:
        channel_count: the number of channels that a bin reads.
    """
    batch_size, _, rows, columns = (get_size(op, bins, axis) for axis in range(4))
    bin_count, roi_count = op.Mul(rows, columns), op.Div(get_size(op, bins, 1), group_count)
    images = split_channel_groups(op, op.Cast(feature_map, to=FLOAT), bin_count, group_count)
    image_count = get_size(op, images, 0)
    corners = reshape(op, op.Cast(bins, to=FLOAT), batch_size, roi_count, group_count, bin_count, 4)
    corners = reshape(op, op.Transpose(corners, perm=[0, 3, 2, 1, 4]), -1, 4)

    # Each bin has its samples' x and then their y, in GridSample's coordinates.
    fractions = (np.arange(sampling_ratio) + (0 if is_dcn_v1 else 0.5)) / sampling_ratio
    interpolation = np.concatenate([np.kron(np.eye(2), share) for share in (1 - fractions, fractions)])
    map_sizes = op.Gather(op.Shape(images), make_constant(op, [3] * sampling_ratio + [2] * sampling_ratio))
    half_cells = op.Div(1.0, op.Cast(map_sizes, to=FLOAT))
    positions = op.MatMul(corners, op.Mul(make_constant(op, 2 * scale * interpolation, np.float32), half_cells))
    # A row holds every region, because an elementwise operator is slow on a short last axis.
    positions, half_cells = op.Sub(reshape(op, positions, image_count, -1), 1.0), op.Tile(half_cells, roi_count)
    # GridSample gives a finite value for a NaN coordinate, which would hide an overflow in the offsets.
    totals = reshape(op, op.ReduceSum(positions, make_constant(op, [1])), -1, 1, 1)
    zeros_or_nan = op.Sub(totals, totals)
    margins = op.Add(op.Mul(half_cells, 0.0 if is_dcn_v1 else 1.0), 1 + _MARGIN_EPSILON)
    is_outside = op.Cast(op.Greater(op.Abs(positions), margins), to=FLOAT)
    positions = op.Min(op.Max(positions, op.Sub(half_cells, 1.0)), op.Sub(1.0, half_cells))
    # A sample outside the margin moves into the zero padding.
    positions = reshape(op, op.Add(positions, op.Mul(is_outside, 4.0)), image_count, roi_count, -1)
    if channel_count >= _MIN_DENSE_CHANNELS:
        sums = _sum_samples_densely(op, images, positions)
    else:
        sums = _sum_samples_sparsely(op, images, positions, sampling_ratio)

    sample_counts = float(sampling_ratio**2)
    if is_dcn_v1:
        axis_masks = make_constant(op, np.kron(np.eye(2), np.ones(sampling_ratio)), np.float32)
        outside_counts = op.Gemm(axis_masks, reshape(op, is_outside, -1, 2 * sampling_ratio), transB=1)
        side_counts = op.Split(op.Sub(float(sampling_ratio), outside_counts), num_outputs=2, _outputs=2)
        sample_counts = reshape(op, op.Max(op.Mul(*side_counts), 1.0), image_count, 1, roi_count)
    means = op.Div(sums, op.Add(zeros_or_nan, sample_counts))
    means = op.Transpose(reshape(op, means, batch_size, -1, roi_count), perm=[0, 2, 1])
    means = op.Transpose(reshape(op, means, -1, bin_count, group_count * channel_count), perm=[0, 2, 1])
    return op.CastLike(reshape(op, means, -1, channel_count, rows, columns), feature_map)
