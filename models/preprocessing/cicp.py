"""Converts to sRGB from a color space that is declared by the code points of ITU-T H.273, not by an ICC profile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deformserve.models.errors import UnsupportedImageError
from deformserve.models.preprocessing.strips import split_rows


class CodePoints(NamedTuple):
    """The ColourPrimaries and TransferCharacteristics values of ITU-T H.273."""

    primaries: int
    transfer: int


_D65, _ILLUMINANT_C = (0.3127, 0.3290), (0.310, 0.316)
_P3_PRIMARIES = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
_SRGB_CHROMATICITIES = (0.640, 0.330), (0.300, 0.600), (0.150, 0.060), _D65
# CIE x and y of red, green, blue and white. 0 and 3 are reserved, and 2 is unspecified.
_CHROMATICITIES = {
    **dict.fromkeys((0, 1, 2, 3), _SRGB_CHROMATICITIES),
    4: ((0.670, 0.330), (0.210, 0.710), (0.140, 0.080), _ILLUMINANT_C),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060), _D65),
    **dict.fromkeys((6, 7), ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), _D65)),
    8: ((0.681, 0.319), (0.243, 0.692), (0.145, 0.049), _ILLUMINANT_C),
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), _D65),
    11: (*_P3_PRIMARIES, (0.314, 0.351)),
    12: (*_P3_PRIMARIES, _D65),
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077), _D65),
}
# HDR reference white, from ITU-R BT.2408. It becomes sRGB's white.
_PQ_WHITE_NITS, _HLG_WHITE_SIGNAL = 203, 0.75
_HLG_TRANSFER, _HLG_SYSTEM_GAMMA = 18, 1.2


def _linearize_srgb(signal: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4))


def _linearize_pq(signal: NDArray[Any]) -> NDArray[Any]:
    """Apply the EOTF of SMPTE ST 2084, and return display light relative to reference white."""
    power = signal ** (32 / 2523)
    nits = 10_000 * ((power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return np.asarray(nits / _PQ_WHITE_NITS)


def _linearize_hlg(signal: NDArray[Any]) -> NDArray[Any]:
    """Apply the inverse OETF of ITU-R BT.2100, and return scene light relative to reference white."""
    signal = np.append(signal, _HLG_WHITE_SIGNAL)
    light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(light[:-1] / light[-1])


_LINEARIZERS: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {
    # Browsers display a still image that declares a camera transfer function (BT.709, BT.601, BT.2020) as sRGB.
    **dict.fromkeys((0, 1, 2, 3, 6, 7, 11, 12, 13, 14, 15), _linearize_srgb),
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: _linearize_pq,
    _HLG_TRANSFER: _linearize_hlg,
}
LINEAR_MAX = 65535
# The nearest 8-bit sRGB level of each 16-bit linear level.
SRGB_LEVELS = np.searchsorted(_linearize_srgb(np.arange(0.5, 255) / 255) * LINEAR_MAX, np.arange(LINEAR_MAX + 1))


def _compute_rgb_to_xyz(chromaticities: tuple[tuple[float, float], ...]) -> NDArray[Any]:
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in chromaticities]).T
    # As one expression, these lines take mypy minutes: it tries every combination of NumPy's overloads.
    primaries, white_point = xyz[:, :3], xyz[:, 3]
    scales = np.linalg.solve(primaries, white_point)
    return np.asarray(primaries * scales)


def convert_code_points_to_srgb(image: Image.Image, code_points: CodePoints) -> Image.Image:
    """Convert `image`, in mode RGB, from the color space of `code_points` to sRGB.

    A pixel above reference white is scaled down to it, which preserves its hue.

    Raises:
        UnsupportedImageError: if the primaries or the transfer function are not supported.
    """
    chromaticities, linearize = _CHROMATICITIES.get(code_points.primaries), _LINEARIZERS.get(code_points.transfer)
    if chromaticities is None or linearize is None:
        raise UnsupportedImageError(
            "unsupported_image",
            f"unsupported color space: color_primaries={code_points.primaries},"
            f" transfer_characteristics={code_points.transfer} (ITU-T H.273); save the image in sRGB",
        )
    if chromaticities == _SRGB_CHROMATICITIES and linearize is _linearize_srgb:
        return image
    rgb_to_xyz = _compute_rgb_to_xyz(chromaticities)
    matrix = np.linalg.solve(_compute_rgb_to_xyz(_SRGB_CHROMATICITIES), rgb_to_xyz)
    # Rows that sum to 1 adapt the source's white point to sRGB's.
    matrix = (matrix / matrix.sum(1, keepdims=True)).astype(np.float32)
    linear_levels, pixels = linearize(np.arange(256) / 255).astype(np.float32), np.array(image)
    for rows in split_rows(*image.size):
        light = linear_levels[pixels[rows]]
        if code_points.transfer == _HLG_TRANSFER:
            light *= (light @ rgb_to_xyz[1])[..., None] ** (_HLG_SYSTEM_GAMMA - 1)
        light = (light @ matrix.T).clip(0)
        light /= light.max(2, keepdims=True).clip(1)
        pixels[rows] = SRGB_LEVELS[(light * LINEAR_MAX + 0.5).astype(np.uint16)]
    return Image.fromarray(pixels)
