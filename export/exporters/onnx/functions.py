"""The plugins in standard ONNX operators. Each function takes an operator builder, its tensors and its constants.

Shapes inside a function can depend on the data. RoI pooling is in `roi_pool.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from deformserve.export.exporters.onnx.builder import (
    FLOAT,
    INT64,
    get_size,
    make_constant,
    make_range,
    map_levels,
    reshape,
)
from deformserve.models.ops.pyramid import plan_pooling_order

# In cells. Four blocks cover a bin of up to 16 x 16 cells, and a larger bin requires more.
_BLOCK_SIDES = (1, 2, 4, 8)


def run_level_mlps(op: Any, features: Any, levels: Any, *parameters: Any, level_count: int) -> Any:
    """Map `features` [N, R, D] to [N, R, outputs], each region with the layers of its level in `levels` [N, R].

    Args:
        parameters: the weight and the bias of each layer, by level and then by layer.
    """
    rows = op.Flatten(features, axis=2)
    layers = list(zip(parameters[::2], parameters[1::2], strict=True))
    depth = len(layers) // level_count

    def run_mlp(level: int, roi_indices: Any) -> Any:
        x = op.Gather(rows, roi_indices)
        for index, (weight, bias) in enumerate(layers[level * depth : (level + 1) * depth]):
            x = op.Gemm(op.Relu(x) if index else x, weight, bias, transB=1)
        return x

    outputs = map_levels(op, levels, level_count, run_mlp)
    return reshape(op, outputs, op.Shape(levels), get_size(op, outputs, 1))


def _compute_bin_spans(op: Any, bin_indices: Any, size: Any, bin_count: int) -> tuple[Any, Any]:
    """Return the first and the last cell of each bin in `bin_indices`, where `bin_count` bins cover `size` cells."""
    scaled = op.Mul(bin_indices, size)
    return op.Div(scaled, bin_count), op.Div(op.Sub(op.Add(scaled, size), 1), bin_count)


def _max_pool_bins(op: Any, feature_map: Any, level: int) -> Any:
    """Pool [N, H, W, C] to [N, level, level, C], one axis at a time. A short bin repeats its last cell."""
    for axis in (1, 2):
        bin_indices = make_constant(op, np.arange(level)[:, None])
        first, last = _compute_bin_spans(op, bin_indices, get_size(op, feature_map, axis), level)
        steps = make_range(op, op.Add(op.ReduceMax(op.Sub(last, first)), 1))
        cells = op.Gather(feature_map, op.Min(op.Add(first, steps), last), axis=axis)
        feature_map = op.ReduceMax(cells, make_constant(op, [axis + 1]), keepdims=0)
    return feature_map


def _pool_pyramid(op: Any, levels: list[int], pool_level: Callable[[int], Any]) -> Any:
    """Concatenate the flattened `levels`. `pool_level` computes each one that no finer level can be reduced to."""
    pooled: dict[int, Any] = {}
    for level, finer_level in plan_pooling_order(levels).items():
        pooled[level] = pool_level(level) if finer_level is None else _max_pool_bins(op, pooled[finer_level], level)
    return op.Concat(*(op.Flatten(op.Transpose(pooled[level], perm=[0, 3, 1, 2])) for level in levels), axis=1)


def spatial_pyramid_pool(op: Any, feature_map: Any, *, levels: list[int]) -> Any:
    """Pool `feature_map` [N, C, H, W] to [N, C * sum(level^2)].

    It uses Gather, because MaxPool has a fixed kernel and would be correct only at the traced size.
    """
    channels_last = op.Transpose(feature_map, perm=[0, 2, 3, 1])
    return _pool_pyramid(op, levels, lambda level: _max_pool_bins(op, channels_last, level))


def _build_max_tables(op: Any, feature_map: Any) -> Any:
    """Return [len(_BLOCK_SIDES)^2 * N, H, W, C] for `feature_map` [N, H, W, C]: by block height, then by block width.

    Each entry is the maximum over the block that starts at its cell. A block ends at the map's edge.
    """
    tables = [feature_map]
    for axis in (1, 2):
        size = get_size(op, feature_map, axis)
        expanded_tables = []
        for table in tables:
            expanded_tables.append(table)
            for side in _BLOCK_SIDES[:-1]:
                neighbors = op.Min(op.Add(make_range(op, size), side), op.Sub(size, 1))
                previous = expanded_tables[-1]
                expanded_tables.append(op.Max(previous, op.Gather(previous, neighbors, axis=axis)))
        tables = expanded_tables
    return op.Concat(*tables, axis=0)


def _cover_spans(op: Any, first: Any, last: Any) -> tuple[Any, Any]:
    """Cover the inclusive cell spans [B, 1] with overlapping blocks.

    Returns:
        Each span's index [B, 1] into `_BLOCK_SIDES`, and the first cells [B, block count] of its blocks.
    """
    length = op.Add(op.Sub(last, first), 1)
    fit_mask = op.Cast(op.Greater(length, make_constant(op, [side - 1 for side in _BLOCK_SIDES[1:]])), to=INT64)
    side_index = op.ReduceSum(fit_mask, make_constant(op, [1]))
    side = op.Gather(make_constant(op, _BLOCK_SIDES), side_index)
    block_count = op.Add(op.ReduceMax(op.Div(op.Sub(length, 1), side)), 1)
    starts = op.Add(first, op.Mul(side, make_range(op, block_count)))
    return side_index, op.Min(starts, op.Add(op.Sub(last, side), 1))


def pool_windows(op: Any, feature_map: Any, windows: Any, *, levels: list[int]) -> Any:
    """Pool `windows` [N, R, 4], in inclusive cells of `feature_map` [N, C, H, W], to [N * R, C * sum(level^2)].

    It reads each bin from tables of block maxima, because MaxRoiPool has no CUDA kernel.
    """
    batch_size, channel_count, height, width = (get_size(op, feature_map, axis) for axis in range(4))
    table = reshape(op, _build_max_tables(op, op.Transpose(feature_map, perm=[0, 2, 3, 1])), -1, channel_count)
    start, end = op.Split(op.Unsqueeze(windows, make_constant(op, [2])), axis=3, num_outputs=2, _outputs=2)

    def get_coordinate(points: Any, axis: int) -> Any:
        return reshape(op, op.Gather(points, make_constant(op, axis), axis=3), -1, 1)

    def pool_level(level: int) -> Any:
        bin_indices = make_constant(op, [(column, row) for row, column in np.ndindex(level, level)])
        spans = _compute_bin_spans(op, bin_indices, op.Add(op.Sub(end, start), 1), level)
        first, last = (op.Add(start, edge) for edge in spans)
        batch_indices = op.Expand(reshape(op, make_range(op, batch_size), -1, 1, 1), op.Shape(first, end=3))
        (width_index, columns), (height_index, rows) = (
            _cover_spans(op, get_coordinate(first, axis), get_coordinate(last, axis)) for axis in (0, 1)
        )
        table_index = op.Add(op.Mul(height_index, len(_BLOCK_SIDES)), width_index)
        planes = op.Add(op.Mul(table_index, batch_size), reshape(op, batch_indices, -1, 1))
        row_starts = op.Mul(op.Add(op.Mul(planes, height), rows), width)
        cells = op.Add(op.Unsqueeze(row_starts, make_constant(op, [2])), op.Unsqueeze(columns, make_constant(op, [1])))
        maxima = op.ReduceMax(op.Gather(table, op.Flatten(cells)), make_constant(op, [1]), keepdims=0)
        return reshape(op, maxima, -1, level, level, channel_count)

    return _pool_pyramid(op, levels, pool_level)


def nms(op: Any, boxes: Any, scores: Any, groups: Any, *, iou_threshold: float, max_detections: int) -> Any:
    """Run greedy NMS within each group, on `boxes` [N, B, 4] with `scores` and `groups` [N, B].

    Returns:
        The kept indices [N, max_detections] by descending score, padded with -1.
    """
    axes = [make_constant(op, [index]) for index in range(3)]
    # Translate each group along x, so that no two groups overlap. The spacing depends only on the image's own boxes.
    image_axes = make_constant(op, [1, 2])
    spacing = op.Add(op.Ceil(op.Sub(op.ReduceMax(boxes, image_axes), op.ReduceMin(boxes, image_axes))), 1.0)
    x_mask = make_constant(op, [[1, 0, 1, 0]], np.float32)
    shifts = op.MatMul(op.Unsqueeze(op.Cast(groups, to=FLOAT), axes[2]), x_mask)
    shifted_boxes = op.Add(boxes, op.Mul(shifts, spacing))
    limits = (
        make_constant(op, [max_detections]),
        make_constant(op, [iou_threshold], np.float32),
        make_constant(op, [-3e38], np.float32),
    )
    # Rows of batch index, 0 and box index, sorted by image and then by descending score.
    selected = op.NonMaxSuppression(shifted_boxes, op.Unsqueeze(scores, axes[1]), *limits)
    batch_indices, box_indices = (op.Gather(selected, make_constant(op, column), axis=1) for column in (0, 2))
    batch_size = get_size(op, scores, 0)
    is_earlier = op.Less(op.Unsqueeze(batch_indices, axes[0]), op.Unsqueeze(make_range(op, batch_size), axes[1]))
    first_rows = op.ReduceSum(op.Cast(is_earlier, to=INT64), axes[1], keepdims=0)
    image_starts = op.Mul(batch_indices, max_detections)
    ranks = op.Sub(make_range(op, op.Shape(batch_indices)), op.Gather(first_rows, batch_indices))
    output_indices = op.Add(image_starts, ranks)
    padding = op.Expand(make_constant(op, -1), op.Mul(batch_size, max_detections))
    return reshape(op, op.ScatterElements(padding, output_indices, box_indices), -1, max_detections)
