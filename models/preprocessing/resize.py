"""Resizes arrays with OpenCV, whose kernels are vectorized and release the GIL."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""Width and height in pixels."""

# Up to this ratio of input to output size, the outer taps of the antialiasing filter have a weight below 0.02.
_MAX_UNFILTERED_RATIO = 4 / 3

# Callers process images concurrently, so OpenCV's thread pool would only add spinning threads.
cv2.setNumThreads(1)


def resize_without_antialiasing(pixels: NDArray[Any], size: Size) -> NDArray[Any]:
    """Resize uint8 `pixels` [height, width, 3] exactly as MMDetection does."""
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def _compute_antialiasing_sigma(ratio: float) -> float:
    # Pillow's triangle filter has the variance ratio² / 6, of which bilinear interpolation supplies 1 / 6.
    return math.sqrt((ratio**2 - 1) / 6) if ratio > _MAX_UNFILTERED_RATIO else 0


def resize_region(pixels: NDArray[Any], region: Sequence[float], size: Size) -> NDArray[Any]:
    """Resize part of uint8 `pixels` [height, width, ...] to `size`, approximating Pillow's antialiased bilinear filter.

    Args:
        region: x1, y1, x2 and y2, which may be fractional. Beyond the bounds of `pixels`, its edges are replicated.
    """
    x1, y1, x2, y2 = region
    if x1 == y1 == 0 and (x2, y2) == size == (pixels.shape[1], pixels.shape[0]):
        return pixels
    ratio_x, ratio_y = (x2 - x1) / size[0], (y2 - y1) / size[1]
    sigma_x, sigma_y = _compute_antialiasing_sigma(ratio_x), _compute_antialiasing_sigma(ratio_y)
    if sigma_x or sigma_y:
        kernel_size = 2 * round(2 * sigma_x) + 1, 2 * round(2 * sigma_y) + 1
        pixels = cv2.GaussianBlur(pixels, kernel_size, sigmaX=sigma_x, sigmaY=sigma_y, borderType=cv2.BORDER_REFLECT)
    # This maps the center of an output pixel to the input. `cv2.resize` cannot take a fractional region.
    matrix = np.array([[ratio_x, 0, x1 + (ratio_x - 1) / 2], [0, ratio_y, y1 + (ratio_y - 1) / 2]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
