"""Draws a detection's box points, attention points and SPP windows. Each function returns a legend of what it drew."""

from deformserve.service.schemas.results import Sampling
from deformserve.service.visualization.canvas import Canvas, RgbColor
from deformserve.service.visualization.legend import ColorbarEntry, Legend, MarkerEntry
from deformserve.service.visualization.palette import (
    BLACK,
    BOX_POINT_COLOR,
    PYRAMID_LEVEL_COLORS,
    UNIT_COLOR,
    WHITE,
    apply_colormap,
)


def draw_unit(canvas: Canvas, sampling: Sampling, radius: float = 3.6) -> Legend:
    """Draw the unit, if there is one."""
    if sampling.unit is None:
        return []
    canvas.draw_circle(sampling.unit, radius, (*UNIT_COLOR, 255), (*BLACK, 255), 0.7)
    return [MarkerEntry("unit", "dot", UNIT_COLOR, "unit")]


def draw_box_points(canvas: Canvas, sampling: Sampling, color: RgbColor = BOX_POINT_COLOR) -> Legend:
    """Draw each box point as a ring, so that a sampling point under it stays visible, with a line from the unit."""
    if sampling.unit is None or not sampling.box_points:
        return []
    for point in sampling.box_points:
        canvas.draw_line(sampling.unit, point, 1.1, (*color, 220))
        canvas.draw_circle(point, 6, (*color, 70), (*color, 255), 1.4)
    return [MarkerEntry("box_points", "dot", color, "points that determine the box")]


def draw_attention(canvas: Canvas, sampling: Sampling, color: RgbColor | None = None) -> Legend:
    """Draw the points of the first listed decoder layer. A coarser level has larger dots.

    Their color shows their weight, or if `color` is given, their opacity does.
    """
    if not sampling.attention:
        return []
    layer = sampling.attention[0]
    samples = sorted(
        (weight, 2 + 0.8 * index, point)
        for index, level in enumerate(layer.levels)
        for weight, point in zip(level.weights, level.points, strict=True)
    )
    max_weight = max(samples[-1][0], 0.01)
    for weight, radius, point in samples:
        opacity = 255 if color is None else round(40 + 215 * weight / max_weight)
        fill = color or apply_colormap(weight / max_weight)
        canvas.draw_circle(point, radius, (*fill, opacity), (*WHITE, opacity // 2), 0.35)
    return [ColorbarEntry("attention", f"attention weight, {layer.name}", "0", f"{max_weight:.2f}")]


def draw_windows(canvas: Canvas, sampling: Sampling) -> Legend:
    """Draw the windows of an SPP block, and the unit."""
    legend: Legend = []
    for index, window in enumerate(sampling.windows):
        color = PYRAMID_LEVEL_COLORS[index % len(PYRAMID_LEVEL_COLORS)]
        canvas.draw_box(window.box, 1.6, (*color, 255), (*color, 16))
        label = f"{window.kernel} \N{MULTIPLICATION SIGN} {window.kernel} window"
        legend.append(MarkerEntry("window", "frame", color, label))
    return legend + draw_unit(canvas, sampling)
