"""The colors of overlays."""

import colorsys

import numpy as np

from deformserve.service.visualization.canvas import RgbColor

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
UNIT_COLOR = (60, 255, 130)
SHIFTED_BIN_COLOR = (255, 196, 40)
POOLED_BIN_COLOR = (120, 200, 255)
BOX_POINT_COLOR = (70, 220, 255)
# These are distinguishable with any type of color vision deficiency.
PYRAMID_LEVEL_COLORS = (WHITE, (255, 196, 40), (255, 96, 160), (70, 130, 255))

# Lightness increases monotonically, so that the colormap is readable in grayscale.
COLORMAP_STOPS = (36, 24, 132), (128, 30, 168), (214, 64, 118), (250, 146, 52), (252, 244, 92)
COLORMAP = np.stack(
    [np.interp(np.linspace(0, 4, 256), range(5), channel) for channel in np.transpose(COLORMAP_STOPS)], 1
).astype(np.uint8)
"""RGB uint8 [256, 3], from the lowest value to the highest."""


def apply_colormap(value: float) -> RgbColor:
    """Return the color of `value`, which is clamped to the range 0 to 1."""
    index = round(255 * min(max(value, 0), 1))
    return int(COLORMAP[index, 0]), int(COLORMAP[index, 1]), int(COLORMAP[index, 2])


def compute_rank_color(rank: int) -> RgbColor:
    """Return the color of the detection at `rank`. It is light enough to be a background for black text."""
    # Steps of the golden angle keep the hues of nearby ranks far apart.
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb((0.5 + 0.618 * rank) % 1, 0.58, 1))
    return red, green, blue
