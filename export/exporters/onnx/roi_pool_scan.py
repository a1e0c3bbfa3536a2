"""RoI pooling for ONNX Runtime's CPU provider, whose RoiAlign reads one channel at a time.

A Scan visits the regions. It gathers each one's cells from a channels-last table, and weights them while they are in
the cache. OpenVINO and CUDA have fast RoiAlign kernels and slow loops, so this is an overload and not the default.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir

from deformserve.export.exporters.onnx.builder import (
    FLOAT,
    INT64,
    flatten_levels,
    get_size,
    make_constant,
    make_range,
    reshape,
)
from deformserve.models.ops.bin_means import MAX_SAMPLES_PER_SIDE


def _clamp_to_index(op: Any, values: Any, max_index: Any) -> Any:
    """Cast `values` to int64 and clamp them, so that NaN never gives an index that is out of bounds."""
    return op.Min(op.Max(op.Cast(values, to=INT64), 0), max_index)


def _merge_reads(op: Any, cells: Any, weights: Any, sampling_ratio: int) -> tuple[Any, Any, Any]:
    """Sum the `weights` [reads, R, bins] of equal `cells`, in the regions whose bins span fewer cells than they read.

    Returns:
        The new cells and weights, and the number [R, 1] of leading reads that each region needs.
    """
    read_axis, bin_axis = make_constant(op, [0]), make_constant(op, [1])
    first_cells = op.ReduceMin(cells, read_axis)
    indices = op.Sub(cells, first_cells)
    spans = op.Add(op.ReduceMax(op.ReduceMax(indices, read_axis, keepdims=0), bin_axis), 1)
    max_read_count = get_size(op, cells, 0) if sampling_ratio else op.ReduceMax(reshape(op, spans, -1))
    reads = reshape(op, make_range(op, max_read_count), -1, 1, 1)
    merged_cells = op.Add(first_cells, reads)
    if sampling_ratio:
        is_merged = op.Less(spans, max_read_count)
        indices, merged_cells = op.Where(is_merged, indices, reads), op.Where(is_merged, merged_cells, cells)
    zeros = op.ConstantOfShape(op.Shape(merged_cells))
    return merged_cells, op.ScatterElements(zeros, indices, weights, reduction="add"), op.Min(spans, max_read_count)


def _compute_axis_weights(
    op: Any, start: Any, end: Any, map_sizes: Any, sampling_ratio: int, is_dcn_v1: bool
) -> tuple[Any, Any, Any]:
    """Return the cells that each bin reads on one axis. A bin's weights are the outer product of its two axes'.

    Args:
        start: [R, bins], in cells, as is `end`.
        map_sizes: int64 [R, 1], the size of each region's feature map.

    Returns:
        Cells and weights [R, bins, reads], and the number [R, 1] of leading reads that each region needs.
    """
    sizes, last_cells = op.Sub(end, start), op.Sub(map_sizes, 1)
    if sampling_ratio:
        counts = make_constant(op, sampling_ratio, np.float32)
        max_count = make_constant(op, [sampling_ratio])
    else:
        integer_counts = _clamp_to_index(op, op.Ceil(sizes), MAX_SAMPLES_PER_SIDE)
        counts = op.Cast(integer_counts, to=FLOAT)
        max_count = op.Max(op.ReduceMax(reshape(op, integer_counts, -1)), 1)
    # The sample axis comes first, because an elementwise operator is slow on a short last axis.
    steps = reshape(op, op.Cast(make_range(op, max_count), to=FLOAT), -1, 1, 1)
    divisors = op.Max(counts, 1.0)
    # A bin with fewer samples than `max_count` repeats its last one, with a weight of 0.
    fractions = op.Div(op.Add(op.Min(steps, op.Sub(divisors, 1.0)), 0.0 if is_dcn_v1 else 0.5), divisors)
    positions = op.Add(start, op.Mul(sizes, fractions))
    clamped = op.Min(op.Max(positions, 0.0), op.Cast(last_cells, to=FLOAT))
    is_inside = op.LessOrEqual(op.Abs(op.Sub(positions, clamped)), 0.5 if is_dcn_v1 else 1.0)
    weights = op.Cast(op.And(is_inside, op.Less(steps, counts)), to=FLOAT)
    weights = op.Div(weights, op.Max(op.ReduceSum(weights, make_constant(op, [0])), 1.0) if is_dcn_v1 else divisors)
    low = _clamp_to_index(op, clamped, last_cells)
    high_weights = op.Mul(op.Sub(clamped, op.Cast(low, to=FLOAT)), weights)
    cells = op.Concat(low, op.Min(op.Add(low, 1), last_cells), axis=0)
    weights = op.Concat(op.Sub(weights, high_weights), high_weights, axis=0)

    if 0 < sampling_ratio <= 2:
        read_counts = op.Expand(make_constant(op, 2 * sampling_ratio), op.Shape(map_sizes))
    else:
        cells, weights, read_counts = _merge_reads(op, cells, weights, sampling_ratio)
    return op.Transpose(op.Min(cells, last_cells), perm=[1, 2, 0]), op.Transpose(weights, perm=[1, 2, 0]), read_counts


def _pool_region(
    op: Any, table: Any, columns: Any, x_weights: Any, x_count: Any, row_starts: Any, y_weights: Any, y_count: Any
) -> Any:
    """Return [bins, 1, C] from `table` [cells, C], and from one region's results of `_compute_axis_weights`."""
    # The builder numbers a subgraph's values from 0 again, and their names must differ from the outer graph's.
    op.builder.push_module("region")
    zero, one, two = (make_constant(op, [index]) for index in range(3))

    def combine_axes(combine: Any, x: Any, y: Any) -> Any:
        x, y = op.Slice(x, zero, x_count, one), op.Slice(y, zero, y_count, one)
        return op.Flatten(combine(op.Unsqueeze(y, two), op.Unsqueeze(x, one)))

    weights = op.Unsqueeze(combine_axes(op.Mul, x_weights, y_weights), one)
    return op.MatMul(weights, op.Gather(table, combine_axes(op.Add, columns, row_starts)))


def pool_multilevel_bins(op: Any, *tensors: Any, scales: Sequence[float], sampling_ratio: int, is_dcn_v1: bool) -> Any:
    """Compute `roi_pool.pool_multilevel_bins`, without groups."""
    feature_maps, (bins, *levels) = tensors[: len(scales)], tensors[len(scales) :]
    batch_size, roi_count, rows, columns = (get_size(op, bins, axis) for axis in range(4))
    channel_count, total_roi_count = get_size(op, feature_maps[0], 1), op.Mul(batch_size, roi_count)
    tables = [
        reshape(op, op.Transpose(op.Cast(feature_map, to=FLOAT), perm=[0, 2, 3, 1]), -1, channel_count)
        for feature_map in feature_maps
    ]
    table = op.Concat(*tables, axis=0) if levels else tables[0]
    roi_levels = flatten_levels(op, levels[0], len(scales)) if levels else op.Mul(make_range(op, total_roi_count), 0)

    def select_by_level(values: Sequence[Any]) -> Any:
        """Return each region's value [N * R, 1], from a value [1] for each level."""
        return reshape(op, op.Gather(op.Concat(*values, axis=0), roi_levels), -1, 1)

    heights, widths = (select_by_level([get_size(op, source, axis) for source in feature_maps]) for axis in (2, 3))
    level_starts = accumulate((get_size(op, level, 0) for level in tables[:-1]), op.Add, initial=make_constant(op, [0]))
    batch_indices = reshape(op, op.Div(make_range(op, total_roi_count), roi_count), -1, 1)
    image_starts = op.Add(select_by_level(list(level_starts)), op.Mul(batch_indices, op.Mul(heights, widths)))
    corners = op.Transpose(reshape(op, op.Cast(bins, to=FLOAT), total_roi_count, -1, 4), perm=[2, 0, 1])
    roi_scales = select_by_level([make_constant(op, [scale], np.float32) for scale in scales])
    corners = op.Sub(op.Mul(corners, roi_scales), 0.5)
    left, top, right, bottom = (op.Gather(corners, make_constant(op, index)) for index in range(4))
    x_reads = _compute_axis_weights(op, left, right, widths, sampling_ratio, is_dcn_v1)
    y, *y_reads = _compute_axis_weights(op, top, bottom, heights, sampling_ratio, is_dcn_v1)
    row_starts = op.Add(op.Mul(y, reshape(op, widths, -1, 1, 1)), reshape(op, image_starts, -1, 1, 1))

    body = op.builder.subgraph(
        lambda body_op, *reads: _pool_region(body_op, table, *reads),
        [ir.val(f"region_input{index}", dtype) for index, dtype in enumerate([INT64, FLOAT, INT64] * 2)],
        [ir.val("region_means", FLOAT)],
    )
    means = op.Scan(*x_reads, row_starts, *y_reads, body=body, num_scan_inputs=6)
    pooled = op.CastLike(reshape(op, means, -1, rows, columns, channel_count), feature_maps[0])
    return op.Transpose(pooled, perm=[0, 3, 1, 2])
