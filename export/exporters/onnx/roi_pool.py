"""RoI pooling with ONNX's RoiAlign, which takes boxes in the feature map's dtype and so runs in fp32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deformserve.export.exporters.onnx.builder import FLOAT, get_size, make_constant, make_range, map_levels, reshape


def _replace_empty_bins(op: Any, bins: Any, scale: float) -> Any:
    """Move each of `bins` [B, 4] that has no samples at a sampling ratio of 0 outside the map, where its mean is 0.

    OpenVINO's RoiAlign returns NaN for an empty bin and can crash on an inverted one, and ONNX Runtime's can raise.
    """
    start, end = op.Split(op.Sub(op.Mul(bins, scale), 0.5), axis=1, num_outputs=2, _outputs=2)
    width, height = op.Split(op.Sub(end, start), axis=1, num_outputs=2, _outputs=2)
    outside = make_constant(op, np.array([-4, -4, -3.5, -3.5]) / scale, np.float32)
    bins = op.Where(op.Greater(op.Min(width, height), 0.0), bins, outside)
    # One non-finite coordinate makes all four NaN, so that an overflow is not hidden.
    extent = op.Add(width, height)
    return op.Add(bins, op.Sub(extent, extent))


def _compute_bin_means(
    op: Any, feature_map: Any, bins: Any, batch_indices: Any, scale: float, sampling_ratio: int, is_dcn_v1: bool
) -> Any:
    """Return [B, C, 1, 1] for `bins` [B, 4]. Each bin is a 1 x 1 RoiAlign, so that it can shift."""

    def roi_align(source: Any, boxes: Any, indices: Any, spatial_scale: float = 1.0) -> Any:
        options = {"coordinate_transformation_mode": "half_pixel", "output_height": 1, "output_width": 1}
        return op.RoiAlign(
            source, boxes, indices, sampling_ratio=sampling_ratio, spatial_scale=spatial_scale, **options
        )

    if not is_dcn_v1:
        boxes = bins if sampling_ratio else _replace_empty_bins(op, bins, scale)
        return roi_align(feature_map, boxes, batch_indices, scale)
    # Upsample by two, so that RoiAlign's margin of one cell equals DCN v1's margin of half a cell.
    upsampled_size = op.Sub(op.Mul(op.Shape(feature_map, start=2), 2), 1)
    shape = op.Concat(op.Shape(feature_map, end=2), upsampled_size, axis=0)
    upsampled = op.Resize(feature_map, None, None, shape, mode="linear", coordinate_transformation_mode="align_corners")
    # Shifting a bin back by half a sampling step puts RoiAlign's first sample on its corner. That sample is often
    # exactly on the margin, and the epsilon prevents rounding from moving it outside.
    steps = np.kron([[-1, -1], [1, 1]], np.eye(2)) / sampling_ratio
    boxes = op.Add(op.MatMul(bins, make_constant(op, 2 * scale * (np.eye(4) - steps / 2), np.float32)), -0.5 + 1e-5)
    # Pooling a map of ones gives the fraction of samples inside the margin, which are the only ones that DCN v1 counts.
    ones = op.Expand(make_constant(op, 1, np.float32), op.Concat(make_constant(op, [1, 1]), upsampled_size, axis=0))
    means = roi_align(upsampled, boxes, batch_indices)
    valid_fraction = roi_align(ones, boxes, op.Mul(batch_indices, 0))
    return op.Div(means, op.Max(valid_fraction, 0.5 / sampling_ratio**2))


def pool_multilevel_bins(
    op: Any, *tensors: Any, scales: Sequence[float], sampling_ratio: int, is_dcn_v1: bool, group_count: int = 0
) -> Any:
    """Average each bin on its region's feature map.

    Args:
        tensors: a feature map [N, C, H, W] for each of `scales`; the bins [N, R, rows, columns, 4] in input pixels;
            and, if there are several maps, each region's level [N, R].
        group_count: if not 0, pooling is position-sensitive, with C / (rows * columns * group_count) channels.

    Returns:
        [N * R, channels, rows, columns].
    """
    feature_maps, (bins, *levels) = tensors[: len(scales)], tensors[len(scales) :]
    batch_size, roi_count, rows, columns = (get_size(op, bins, axis) for axis in range(4))
    bin_count = op.Mul(rows, columns)
    batch_indices = reshape(op, make_range(op, batch_size), -1, 1, 1)
    sources = [op.Cast(feature_map, to=FLOAT) for feature_map in feature_maps]
    if group_count:
        group_indices = reshape(op, op.Mod(make_range(op, roi_count), group_count), -1, 1)
        bin_indices = op.Add(op.Mul(batch_indices, bin_count), make_range(op, bin_count))
        batch_indices = op.Add(op.Mul(bin_indices, group_count), group_indices)
        sources = [split_channel_groups(op, source, bin_count, group_count) for source in sources]
    batch_indices = op.Expand(batch_indices, op.Concat(batch_size, roi_count, bin_count, axis=0))
    batch_indices = reshape(op, batch_indices, -1, bin_count)
    boxes = reshape(op, op.Cast(bins, to=FLOAT), -1, bin_count, 4)
    channel_count = get_size(op, sources[0], 1)

    def pool_level(level: int, level_boxes: Any, level_batch_indices: Any) -> Any:
        flattened = reshape(op, level_boxes, -1, 4), reshape(op, level_batch_indices, -1)
        means = _compute_bin_means(op, sources[level], *flattened, scales[level], sampling_ratio, is_dcn_v1)
        return reshape(op, means, -1, rows, columns, channel_count)

    def pool_level_rois(level: int, roi_indices: Any) -> Any:
        return pool_level(level, op.Gather(boxes, roi_indices), op.Gather(batch_indices, roi_indices))

    pooled = map_levels(op, levels[0], len(scales), pool_level_rois) if levels else pool_level(0, boxes, batch_indices)
    return op.Transpose(op.CastLike(pooled, feature_maps[0]), perm=[0, 3, 1, 2])


def split_channel_groups(op: Any, feature_map: Any, bin_count: Any, group_count: int) -> Any:
    """Return [N * bin_count * group_count, D, H, W], in which the channels of each bin and group are an image."""
    image_count = op.Mul(op.Mul(get_size(op, feature_map, 0), bin_count), group_count)
    return reshape(op, feature_map, image_count, -1, op.Shape(feature_map, start=2))
