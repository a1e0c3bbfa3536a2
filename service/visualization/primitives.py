"""Draws sampling points, bins, pyramid cells and dilation. A function that returns a `Legend` lists what it drew."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from deformserve.models.preprocessing.resize import resize_region
from deformserve.service.schemas.results import Box, DilationMap, Point, Sampling
from deformserve.service.visualization.canvas import Canvas, RgbColor
from deformserve.service.visualization.detection_points import draw_attention, draw_box_points, draw_unit, draw_windows
from deformserve.service.visualization.legend import ColorbarEntry, Legend, MarkerEntry
from deformserve.service.visualization.palette import (
    BLACK,
    COLORMAP,
    POOLED_BIN_COLOR,
    PYRAMID_LEVEL_COLORS,
    SHIFTED_BIN_COLOR,
    WHITE,
    apply_colormap,
)

# The first layer of a trace has the fewest points, so they are the largest.
_POINT_RADII_BY_DEPTH = (3.8, 2.7, 2.0)
_HEATMAP_OPACITY = 0.68


def _compute_center(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def draw_sampling_overview(canvas: Canvas, sampling: Sampling, color: RgbColor) -> None:
    """Draw the shifted bins and the points in `color`, and the unit in white. A point's opacity shows its weight."""
    for box in sampling.bins.shifted if sampling.bins else []:
        canvas.draw_box(box, 0.7, (*color, 140))
    for layer, radius in reversed(list(zip(sampling.layers, _POINT_RADII_BY_DEPTH, strict=False))):
        for point, weight in zip(layer.points, layer.weights, strict=True):
            opacity = round(120 + 135 * weight)
            canvas.draw_circle(point, 0.9 * radius, (*color, opacity), (*BLACK, opacity))
    draw_box_points(canvas, sampling, color)
    draw_attention(canvas, sampling, color)
    if sampling.unit is not None:
        canvas.draw_circle(sampling.unit, 3.2, (*WHITE, 255), (*BLACK, 255), 0.9)


def draw_points(canvas: Canvas, sampling: Sampling) -> Legend:
    """Draw the unit, its sampling points colored by weight, and the regular grid of the deepest traced layer.

    Any box points and attention points are drawn too.
    """
    detection_legend = draw_box_points(canvas, sampling) + draw_attention(canvas, sampling)
    if sampling.unit is None or not sampling.layers:
        return draw_unit(canvas, sampling) + detection_legend
    start_layer, regular_points = sampling.layers[0], sampling.layers[-1].regular
    # Markers shrink with the grid's spacing, so that adjacent ones remain distinct.
    grid_spacing = canvas.convert_to_base_widths(math.dist(*regular_points[:2]))
    marker_scale = min(1.5, max(0.6, math.sqrt(grid_spacing) / 3.6))
    for point in start_layer.points:
        canvas.draw_line(sampling.unit, point, 0.6, (*WHITE, 130))
    for layer, radius in reversed(list(zip(sampling.layers, _POINT_RADII_BY_DEPTH, strict=False))):
        outline, outline_width = ((*WHITE, 255), 0.6) if layer is start_layer else ((*WHITE, 120), 0.35)
        for weight, point in sorted(zip(layer.weights, layer.points, strict=True)):
            canvas.draw_circle(point, radius * marker_scale, (*apply_colormap(weight), 255), outline, outline_width)
    for regular_point in set(map(tuple, regular_points)):
        canvas.draw_cross(regular_point, 2.3 * marker_scale, (*WHITE, 255))
    return [
        *draw_unit(canvas, sampling, 3.6 * marker_scale),
        MarkerEntry("regular_grid", "cross", WHITE, "regular grid"),
        ColorbarEntry("weight", "sampling points, by weight", "0", "1"),
        *detection_legend,
    ]


def draw_bins(canvas: Canvas, sampling: Sampling) -> Legend:
    """Draw the regular bins and, if any has a nonzero offset, the shifted bins with a line for each offset."""
    if (bins := sampling.bins) is None:
        return []
    displaced_bins = [pair for pair in zip(bins.regular, bins.shifted, strict=True) if pair[0] != pair[1]]
    for box in bins.regular:
        canvas.draw_box(box, 0.8, (*WHITE, 95 if displaced_bins else 220))
    regular_entry = MarkerEntry("regular_bins", "frame", WHITE, "regular bins")
    if not displaced_bins:
        return [regular_entry]
    for box in bins.shifted:
        canvas.draw_box(box, 1, (*SHIFTED_BIN_COLOR, 235), (*SHIFTED_BIN_COLOR, 26))
    for regular_bin, shifted_bin in displaced_bins:
        canvas.draw_line(_compute_center(regular_bin), _compute_center(shifted_bin), 0.9, (*WHITE, 235))
        canvas.draw_circle(_compute_center(shifted_bin), 1.6, (*SHIFTED_BIN_COLOR, 255), (*BLACK, 200), 0.35)
    return [regular_entry, MarkerEntry("shifted_bins", "frame", SHIFTED_BIN_COLOR, "shifted bins")]


def draw_points_over_bins(canvas: Canvas, sampling: Sampling) -> Legend:
    """Draw the points over the shifted bins, which are translucent and have a color that is not in the colormap."""
    if sampling.bins is None:
        return draw_points(canvas, sampling)
    for box in sampling.bins.shifted:
        canvas.draw_box(box, 0.8, (*POOLED_BIN_COLOR, 130))
    return [MarkerEntry("pooled_bins", "frame", POOLED_BIN_COLOR, "pooled bins"), *draw_points(canvas, sampling)]


def draw_pyramid(canvas: Canvas, sampling: Sampling) -> Legend:
    """Draw the cells of each SPP level. Coarser levels come first with wider lines, so coincident edges are visible."""
    if sampling.windows:
        return draw_windows(canvas, sampling)
    levels = sorted(sampling.pyramid, key=lambda level: -level.size)
    colors = [PYRAMID_LEVEL_COLORS[index % len(PYRAMID_LEVEL_COLORS)] for index in range(len(levels))]
    for index in reversed(range(len(levels))):
        for cell in levels[index].cells:
            canvas.draw_box(cell, 1 + 1.8 * index, (*colors[index], 255))
    return [
        MarkerEntry("pyramid_level", "frame", color, f"{level.size} \N{MULTIPLICATION SIGN} {level.size}")
        for level, color in zip(levels, colors, strict=True)
    ]


def render_dilation_heatmap(
    background: NDArray[Any], viewport: Box, dilation_map: DilationMap
) -> tuple[NDArray[Any], Legend]:
    """Blend a heatmap of `dilation_map` with a grayscale copy of `background`, which shows the region `viewport`.

    Both `background` and the result are RGB uint8 [height, width, 3]. The colormap spans the values from their minimum
    to their 99th percentile.
    """
    values = np.array(dilation_map.values)
    min_value = math.floor(10 * values.min()) / 10
    max_value = max(math.ceil(10 * np.quantile(values, 0.99)) / 10, min_value + 0.1)
    # The viewport's corners in cell coordinates. Edge cells are replicated to cover them.
    corners = (np.reshape(viewport, (2, 2)) - dilation_map.origin) / dilation_map.step + 0.5
    color_indices = (255 * (values - min_value) / (max_value - min_value)).clip(0, 255).round().astype(np.uint8)
    height, width = background.shape[:2]
    heatmap = cv2.applyColorMap(resize_region(color_indices, tuple(corners.flat), (width, height)), COLORMAP[:, None])
    gray = cv2.cvtColor(cv2.cvtColor(background, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    blended = cv2.addWeighted(gray, 1 - _HEATMAP_OPACITY, heatmap, _HEATMAP_OPACITY, 0, dst=gray)
    max_label = f"{max_value:.1f}{'+' if values.max() > max_value else ''}"
    entry = ColorbarEntry("dilation", f"effective dilation, {dilation_map.layer}", f"{min_value:.1f}", max_label)
    return blended, [entry]
