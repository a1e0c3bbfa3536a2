"""Draws antialiased shapes on an overlay, at positions in the original image's coordinates."""

import itertools
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from deformserve.service.schemas.results import Box

RgbColor = tuple[int, int, int]
RgbaColor = tuple[int, int, int, int]
"""Each component is from 0 to 255."""

# Pillow does not antialias shapes, so an overlay whose long side is less than this is supersampled.
_MIN_SUPERSAMPLED_SIDE = 1600
_MAX_SUPERSAMPLING_FACTOR = 4


def compute_base_width(overlay_size: tuple[int, int]) -> float:
    """Return the width in pixels of a thin line. The sizes of all shapes and text are multiples of it."""
    return max(1.0, math.sqrt(overlay_size[0] * overlay_size[1]) / 640)


def map_to_overlay(coordinates: Sequence[float], viewport: Box, overlay_size: tuple[int, int]) -> list[float]:
    """Map `coordinates`, a flat sequence of (x, y) pairs, from image pixels to an overlay that shows `viewport`."""
    return [
        (value - viewport[axis]) * overlay_size[axis] / (viewport[axis + 2] - viewport[axis])
        for value, axis in zip(coordinates, itertools.cycle((0, 1)))
    ]


class Canvas:
    """Positions are in image pixels. Widths and radii are multiples of the base width (`compute_base_width`)."""

    def __init__(self, overlay: Image.Image, viewport: Box) -> None:
        """Draw over `overlay`, which shows the region `viewport` of the image. It may be modified in place."""
        self._factor = min(_MAX_SUPERSAMPLING_FACTOR, math.ceil(_MIN_SUPERSAMPLED_SIDE / max(overlay.size)))
        size = overlay.width * self._factor, overlay.height * self._factor
        self._supersampled_image = overlay.resize(size, Image.Resampling.NEAREST) if self._factor > 1 else overlay
        self._draw = ImageDraw.Draw(self._supersampled_image, "RGBA")
        self._base_width = compute_base_width(overlay.size) * self._factor
        self._viewport = viewport
        # A clamped coordinate stays outside the overlay, and bounds Pillow's integers and run time.
        self._max_coordinate = 8 * max(size)

    def _map_coordinates(self, coordinates: Sequence[float]) -> list[float]:
        mapped = map_to_overlay(coordinates, self._viewport, self._supersampled_image.size)
        return [min(max(value, -self._max_coordinate), self._max_coordinate) for value in mapped]

    def _convert_to_pixels(self, width: float) -> int:
        return max(1, round(width * self._base_width))

    def convert_to_base_widths(self, length: float) -> float:
        """Return the horizontal `length`, in image pixels, as a multiple of the base width."""
        return length * self._supersampled_image.width / (self._viewport[2] - self._viewport[0]) / self._base_width

    def draw_circle(
        self, center: Sequence[float], radius: float, fill: RgbaColor, outline: RgbaColor, outline_width: float = 0.5
    ) -> None:
        """Draw a filled circle with an outline."""
        pixel_radius, pixel_width = radius * self._base_width, self._convert_to_pixels(outline_width)
        self._draw.circle(self._map_coordinates(center), pixel_radius, fill, outline, pixel_width)

    def draw_cross(self, center: Sequence[float], radius: float, color: RgbaColor) -> None:
        """Draw an axis-aligned cross with a dark outline."""
        (x, y), pixel_radius = self._map_coordinates(center), radius * self._base_width
        for line_color, width in (((0, 0, 0, 150), 1.7), (color, 0.8)):
            for endpoints in ((x - pixel_radius, y, x + pixel_radius, y), (x, y - pixel_radius, x, y + pixel_radius)):
                self._draw.line(endpoints, line_color, self._convert_to_pixels(width))

    def draw_line(self, start: Sequence[float], end: Sequence[float], width: float, color: RgbaColor) -> None:
        """Draw a line segment."""
        self._draw.line(self._map_coordinates([*start, *end]), color, self._convert_to_pixels(width))

    def draw_box(self, box: Sequence[float], width: float, outline: RgbaColor, fill: RgbaColor | None = None) -> None:
        """Draw `box` with its outline centered on its edges, so that the common edge of adjacent boxes is one line."""
        (x1, y1, x2, y2), pixel_width = self._map_coordinates(box), self._convert_to_pixels(width)
        start_margin, end_margin = pixel_width / 2, pixel_width / 2 - 0.5
        top_left = min(x1, x2) - start_margin, min(y1, y2) - start_margin
        bottom_right = max(x1, x2) + end_margin, max(y1, y2) + end_margin
        self._draw.rectangle((*top_left, *bottom_right), fill, outline, pixel_width)

    def render_image(self) -> Image.Image:
        """Return the overlay at its original size. Pixels that no shape covers are unchanged."""
        return self._supersampled_image.reduce(self._factor) if self._factor > 1 else self._supersampled_image
