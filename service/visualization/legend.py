"""An overlay's legend, drawn on the overlay or serialized for the response."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

from deformserve.service.schemas.results import LegendEntry, LegendId
from deformserve.service.visualization.canvas import RgbColor
from deformserve.service.visualization.layout import Rectangle, find_least_occluding_rectangle
from deformserve.service.visualization.palette import COLORMAP, COLORMAP_STOPS
from deformserve.service.visualization.text import compute_font_size, select_font

_SUPERSAMPLING_FACTOR = 4


class MarkerEntry(NamedTuple):
    id: LegendId
    marker: Literal["dot", "cross", "frame"]
    color: RgbColor
    label: str


class ColorbarEntry(NamedTuple):
    id: LegendId
    label: str
    min_label: str
    max_label: str


Legend = list[MarkerEntry | ColorbarEntry]


def _format_hex_color(color: RgbColor) -> str:
    return f"#{bytes(color).hex()}"


def serialize_legend_entry(entry: MarkerEntry | ColorbarEntry) -> LegendEntry:
    """Return `entry` as response data, for a client that renders the legend itself."""
    if isinstance(entry, MarkerEntry):
        return LegendEntry(entry.id, entry.marker, entry.label, [_format_hex_color(entry.color)])
    colors = [_format_hex_color(stop) for stop in COLORMAP_STOPS]
    return LegendEntry(entry.id, "scale", entry.label, colors, (entry.min_label, entry.max_label))


def _render_marker_mask(entry: MarkerEntry, marker_size: int) -> Image.Image:
    """Return an antialiased mask of `entry.marker` in mode L, `marker_size` pixels square."""
    end = marker_size * _SUPERSAMPLING_FACTOR - 1
    draw, line_width = ImageDraw.Draw(mask := Image.new("L", (end + 1, end + 1))), round(end / 7)
    if entry.marker == "dot":
        draw.ellipse((0, 0, end, end), 255)
    elif entry.marker == "frame":
        draw.rectangle((0, 0, end, end), None, 255, line_width)
    else:
        draw.line((0, end / 2, end, end / 2), 255, line_width)
        draw.line((end / 2, 0, end / 2, end), 255, line_width)
    return mask.reduce(_SUPERSAMPLING_FACTOR)


def draw_legend(overlay: Image.Image, legend: Legend, occupied_rectangles: Sequence[Rectangle]) -> None:
    """Draw `legend` in the corner of `overlay` where it occludes the least area of `occupied_rectangles`.

    The legend is omitted if it needs more than the overlay's width, or more than half of its height.
    """
    font_size = round(0.85 * compute_font_size(overlay.size))
    row_height, margin, marker_size = round(1.45 * font_size), round(0.7 * font_size), round(0.75 * font_size)
    fonts = [select_font(entry.label, font_size) for entry in legend]
    row_widths = [
        round(font.getlength(entry.label)) + (marker_size + margin if isinstance(entry, MarkerEntry) else 0)
        for entry, font in zip(legend, fonts, strict=True)
    ]
    width = 2 * margin + max(*row_widths, 7 * font_size)
    height = margin + row_height * sum(1 if isinstance(entry, MarkerEntry) else 2 for entry in legend)
    if width + 2 * margin > overlay.width or 2 * height > overlay.height:
        return
    corners = [
        (x, y) for y in (overlay.height - height - margin, margin) for x in (overlay.width - width - margin, margin)
    ]
    panel = list(map(round, find_least_occluding_rectangle(corners, (width, height), occupied_rectangles)))
    draw = ImageDraw.Draw(overlay, "RGBA")
    draw.rounded_rectangle(panel, margin / 2, (14, 16, 22, 215))
    left, right, center_y = panel[0] + margin, panel[2] - margin, panel[1] + (margin + row_height) // 2
    for entry, font in zip(legend, fonts, strict=True):
        if isinstance(entry, MarkerEntry):
            overlay.paste(entry.color, (left, center_y - marker_size // 2), _render_marker_mask(entry, marker_size))
            draw.text((left + marker_size + margin, center_y), entry.label, "white", font, anchor="lm")
        else:
            draw.text((left, center_y), entry.label, "white", font, anchor="lm")
            center_y += row_height
            draw.text((left, center_y), entry.min_label, "white", font, anchor="lm")
            draw.text((right, center_y), entry.max_label, "white", font, anchor="rm")
            colorbar_left = left + round(font.getlength(entry.min_label)) + margin // 2
            colorbar_right = right - round(font.getlength(entry.max_label)) - margin // 2
            colorbar = Image.fromarray(COLORMAP[None]).resize((max(1, colorbar_right - colorbar_left), marker_size))
            overlay.paste(colorbar, (colorbar_left, center_y - marker_size // 2))
        center_y += row_height
