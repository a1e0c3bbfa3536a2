"""Computes an overlay's size and viewport (the region of the image that it shows), and renders its background."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.preprocessing.resize import Size, resize_region
from deformserve.service.schemas.params import MAX_OVERLAY_SIDE, DetectParams
from deformserve.service.schemas.results import Box, Result, Sampling
from deformserve.service.visualization.canvas import map_to_overlay

# The viewport's size as a multiple of its content's. The margin is for a label and the legend.
_MARGIN_FACTOR = 1.2
# Multiples of the image's size.
_MIN_VIEWPORT_SCALE, _MAX_VIEWPORT_SCALE = 1 / 16, 2.0
_OUT_OF_BOUNDS_COLOR = (24, 26, 33)


def _compute_overlay_size(width: int, height: int, long_side: float | None) -> Size:
    """Return `width` and `height` scaled to `long_side`, or if it is None, halved until within `MAX_OVERLAY_SIDE`."""
    original_long_side = max(width, height)
    if long_side is not None:
        width, height = (max(1, round(length * long_side / original_long_side)) for length in (width, height))
        return width, height
    # A JPEG can be decoded directly at these sizes.
    halving_count = ((original_long_side - 1) // MAX_OVERLAY_SIDE).bit_length()
    return max(1, width >> halving_count), max(1, height >> halving_count)


def _iterate_drawn_coordinates(sampling: Sampling, params: DetectParams) -> Iterator[ArrayLike]:
    """Yield the points of each layer and the bins of `sampling`, where `params.view` shows them."""
    if params.view in ("overview", "sampling", "points"):
        yield from (layer.points + layer.regular for layer in sampling.layers)
        yield from (level.points for layer in sampling.attention[:1] for level in layer.levels)
        if sampling.box_points:
            yield sampling.box_points
    if params.view == "pyramid":
        yield from (window.box for window in sampling.windows)
    if params.view in ("overview", "sampling", "bins", "pyramid") and sampling.bins is not None:
        yield sampling.bins.regular + sampling.bins.shifted


def list_highlighted_bounds(result: Result, params: DetectParams) -> list[Box]:
    """Return the boxes of the highlighted detections, and the bounds of each drawn set of points or bins."""
    detections = [result.detections[rank] for rank in params.highlighted_ranks if rank < len(result.detections)]
    samplings = [detection.sampling for detection in detections if detection.sampling is not None]
    point_sets = [
        np.reshape(coordinates, (-1, 2))
        for sampling in samplings + (result.pixels or [])
        for coordinates in _iterate_drawn_coordinates(sampling, params)
    ]
    point_bounds = [(*points.min(0).tolist(), *points.max(0).tolist()) for points in point_sets]
    return [detection.box for detection in detections] + point_bounds


def compute_viewport(result: Result, params: DetectParams) -> Box | None:
    """Return the region that a zoomed overlay shows, in image pixels, or None for the whole image.

    The viewport has the image's aspect ratio, and extends beyond the image only as far as its content requires.
    """
    if not params.zoom or not (bounds := list_highlighted_bounds(result, params)):
        return None
    image_size, corners = np.array([result.width, result.height]), np.reshape(bounds, (-1, 2))
    corners = corners.clip(image_size * (1 - _MAX_VIEWPORT_SCALE) / 2, image_size * (1 + _MAX_VIEWPORT_SCALE) / 2)
    content_min, content_max = corners.min(0), corners.max(0)
    scale = _MARGIN_FACTOR * ((content_max - content_min) / image_size).max()
    viewport_size = image_size * np.clip(scale, _MIN_VIEWPORT_SCALE, _MAX_VIEWPORT_SCALE)
    min_origin, max_origin = np.minimum(content_min, 0), np.maximum(content_max, image_size) - viewport_size
    centered_origin = (content_min + content_max - viewport_size) / 2
    origin = np.where(
        min_origin <= max_origin, centered_origin.clip(min_origin, max_origin), (min_origin + max_origin) / 2
    )
    x1, y1, x2, y2 = np.concatenate([origin, origin + viewport_size]).round(2).tolist()
    return x1, y1, x2, y2


def _decode_at_long_side(encoded_image: EncodedImage, long_side: float | None) -> NDArray[Any]:
    return encoded_image.decode_pixels(partial(_compute_overlay_size, long_side=long_side), allow_reduced_decode=True)[
        0
    ]


def render_background(encoded_image: EncodedImage, result: Result, params: DetectParams) -> NDArray[Any]:
    """Decode the region `result.overlay_box` of `encoded_image`, or else the whole image, at the overlay's size.

    Returns:
        RGB uint8 [height, width, 3].
    """
    if (viewport := result.overlay_box) is None:
        return _decode_at_long_side(encoded_image, params.overlay_size)
    overlay_size = _compute_overlay_size(result.width, result.height, params.overlay_size)
    # A large JPEG is decoded only at the resolution that the viewport needs.
    long_side = min(max(result.width, result.height), max(overlay_size) * result.width / (viewport[2] - viewport[0]))
    pixels = _decode_at_long_side(encoded_image, long_side)
    # The whole image's bounds in overlay pixels, and their intersection with the overlay.
    x1, y1, x2, y2 = map_to_overlay((0, 0, result.width, result.height), viewport, overlay_size)
    left, top, right, bottom = np.clip((x1, y1, x2, y2), 0, overlay_size * 2).round().astype(int).tolist()
    width, height = overlay_size
    if left >= right or top >= bottom:
        return np.full((height, width, 3), _OUT_OF_BOUNDS_COLOR, np.uint8)
    region = map_to_overlay((left, top, right, bottom), (x1, y1, x2, y2), (pixels.shape[1], pixels.shape[0]))
    crop = resize_region(pixels, region, (right - left, bottom - top))
    if crop.shape[:2] == (height, width):
        return crop
    margins = top, height - bottom, left, width - right
    return cv2.copyMakeBorder(crop, *margins, cv2.BORDER_CONSTANT, value=_OUT_OF_BOUNDS_COLOR)
