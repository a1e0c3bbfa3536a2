"""Selects fonts and draws the labels of detections."""

import math
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from typing import NamedTuple

import fontpkg.pil
from PIL import Image, ImageDraw, ImageFont

from deformserve.service.visualization.canvas import RgbColor, compute_base_width
from deformserve.service.visualization.layout import Rectangle, find_label_rectangle

_MAX_NAME_LENGTH = 48
_MIN_FONT_SIZE = 9


class Label(NamedTuple):
    name: str
    score: float
    box: Rectangle
    color: RgbColor


def compute_font_size(overlay_size: tuple[int, int]) -> int:
    """Return the font size of labels in pixels."""
    return round(13 * compute_base_width(overlay_size))


@lru_cache(maxsize=16)
def _load_font(font_size: int, is_east_asian: bool) -> ImageFont.FreeTypeFont:
    if is_east_asian:
        return ImageFont.truetype(str(files("noto_cjk_sans_jp_regular") / "NotoSansCJKjp-Regular.otf"), font_size)
    font: ImageFont.FreeTypeFont = fontpkg.pil.truetype("Noto Sans", font_size, weight=560)
    return font


def select_font(text: str, font_size: int) -> ImageFont.FreeTypeFont:
    """Return Noto Sans CJK if `text` has an East Asian character, and otherwise Noto Sans."""
    return _load_font(font_size, any(unicodedata.east_asian_width(character) in ("W", "F", "H") for character in text))


def _fit_text(name: str, suffix: str, font_size: int, max_width: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """Return `name` plus `suffix` and a font that fit in `max_width`. Reduce the font size, then truncate `name`."""
    name = " ".join(name.split())
    for name_length in range(min(len(name), _MAX_NAME_LENGTH), -1, -1):
        text = name[:name_length] + ("…" if name_length < len(name) else "") + suffix
        width = select_font(text, font_size).getlength(text) + font_size / 2
        if (fitted_font_size := min(font_size, int(font_size * max_width / width))) >= _MIN_FONT_SIZE:
            break
    return text, select_font(text, max(fitted_font_size, _MIN_FONT_SIZE))


def draw_labels(overlay: Image.Image, labels: Sequence[Label]) -> list[Rectangle]:
    """Draw `labels` on `overlay` in order of priority, and return the rectangles that they occupy.

    A label that would overlap an earlier one at every position on its box is omitted.
    """
    draw, margin = ImageDraw.Draw(overlay), compute_base_width(overlay.size)
    rectangles: list[Rectangle] = []
    for name, score, (x1, y1, x2, y2), color in labels:
        text, font = _fit_text(name, f" {score:.2f}", compute_font_size(overlay.size), overlay.width)
        label_size = math.ceil(font.getlength(text) + font.size / 2), math.ceil(1.4 * font.size)
        if rectangle := find_label_rectangle((x1 - margin, y1, x2 + margin, y2), label_size, overlay.size, rectangles):
            rectangles.append(rectangle)
            left, top, right, bottom = rectangle
            # Pillow includes the right and bottom edges.
            draw.rectangle((left, top, right - 1, bottom - 1), color)
            draw.text((left + font.size / 4, top + 1.07 * font.size), text, "black", font, anchor="ls")
    return rectangles
