"""Composes the requested view of a result over its image, and encodes the overlay."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deformserve.service.schemas.params import DetectParams, View
from deformserve.service.schemas.results import Box, Result, Sampling
from deformserve.service.visualization import primitives
from deformserve.service.visualization.canvas import Canvas, map_to_overlay
from deformserve.service.visualization.encoding import encode_overlay
from deformserve.service.visualization.legend import Legend, draw_legend, serialize_legend_entry
from deformserve.service.visualization.palette import WHITE, compute_rank_color
from deformserve.service.visualization.text import Label, draw_labels
from deformserve.service.visualization.viewport import list_highlighted_bounds

_DETAIL_VIEW_RENDERERS: dict[View, Callable[[Canvas, Sampling], Legend]] = {
    "sampling": primitives.draw_points_over_bins,
    "points": primitives.draw_points,
    "bins": primitives.draw_bins,
    "pyramid": primitives.draw_pyramid,
}
# A 3 x 4 color matrix that darkens and desaturates a detail view's background, for contrast with colored shapes.
_DIMMING_MATRIX = np.array([(0.36, 0.17, 0.03, 12), (0.09, 0.44, 0.03, 12), (0.09, 0.17, 0.30, 14)])


def _compose_view(background: NDArray[Any], viewport: Box, result: Result, params: DetectParams) -> Image.Image:
    detections, view = result.detections, params.view
    # In descending order of rank, so that the detection with the highest score is drawn on top.
    highlighted_ranks = sorted({rank for rank in params.highlighted_ranks if rank < len(detections)}, reverse=True)
    box_ranks = range(len(detections))[::-1] if view in ("overview", "boxes") else highlighted_ranks
    traces = [
        (sampling, compute_rank_color(rank)) for rank in highlighted_ranks if (sampling := detections[rank].sampling)
    ]
    traces += [(sampling, WHITE) for sampling in result.pixels or []]
    legend: Legend = []
    if view == "dilation" and result.dilation is not None:
        background, legend = primitives.render_dilation_heatmap(background, viewport, result.dilation)
    elif view in _DETAIL_VIEW_RENDERERS and traces:
        background = cv2.transform(background, _DIMMING_MATRIX)

    canvas = Canvas(Image.fromarray(background), viewport)
    if view == "overview":
        for sampling, color in traces:
            primitives.draw_sampling_overview(canvas, sampling, color)
    for rank in box_ranks:
        canvas.draw_box(detections[rank].box, 2, (*compute_rank_color(rank), 255))
    if draw_detail := _DETAIL_VIEW_RENDERERS.get(view):
        legend = list(dict.fromkeys(entry for sampling, _ in traces for entry in draw_detail(canvas, sampling)))
    overlay = canvas.render_image()

    labels = []
    for rank in reversed(box_ranks):
        detection = detections[rank]
        box = map_to_overlay(detection.box, viewport, overlay.size)
        labels.append(Label(detection.label, detection.score, box, compute_rank_color(rank)))
    occupied_rectangles = draw_labels(overlay, labels)
    if legend and params.legend:
        highlighted_bounds = list_highlighted_bounds(result, params)
        occupied_rectangles += [map_to_overlay(bounds, viewport, overlay.size) for bounds in highlighted_bounds]
        draw_legend(overlay, legend, occupied_rectangles)
    elif legend:
        result.overlay_legend = [serialize_legend_entry(entry) for entry in legend]
    return overlay


def draw_overlay(background: NDArray[Any], result: Result, params: DetectParams) -> bytes:
    """Draw `params.view` of `result` over `background`, and return it encoded as JPEG or PNG.

    If `params.legend` is false, the view's legend is stored in `result.overlay_legend` and not drawn.

    Args:
        background: the region `result.overlay_box` of the image, or else the whole image, at any scale, as RGB uint8
            [height, width, 3].
    """
    viewport = result.overlay_box or (0, 0, result.width, result.height)
    is_plain = params.view == "photo"
    overlay = Image.fromarray(background) if is_plain else _compose_view(background, viewport, result, params)
    return encode_overlay(overlay, params.response_image_format or params.overlay_format)
