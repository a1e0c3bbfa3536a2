"""Converts pixels from an ICC profile to sRGB.

Little CMS takes longer than decoding does. So the profiles of cameras and phones, which are three tone curves and a
matrix, are applied with OpenCV, once that has given Little CMS's result on test colors.
"""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from deformserve.models.preprocessing.cicp import LINEAR_MAX, SRGB_LEVELS
from deformserve.models.preprocessing.strips import split_rows

ColorTransform = Callable[[NDArray[Any]], NDArray[Any]]
"""Maps uint8 [height, width, channels], or [height, width] for gray, to sRGB uint8 [height, width, 3]."""

_TAG_COUNT_OFFSET = 128
_TAG_ENTRY = struct.Struct(">4sII")
_CURVE_TAGS = (b"rTRC", b"gTRC", b"bTRC")
_SRGB_PROFILE = ImageCms.createProfile("sRGB")
_SRGB_TABLE = SRGB_LEVELS.astype(np.uint8)
# In 8-bit levels.
_MAX_ROUNDING_ERROR = 1
_TEST_COLOR_COUNT = 4096


def _evaluate_tone_curve(tag: bytes) -> NDArray[Any]:
    """Return the linear light [256] of each 8-bit level, from a `curv` tag or a `para` tag of type 0 or 3."""
    signal = np.arange(256) / 255
    if tag.startswith(b"curv"):
        table = np.frombuffer(tag, ">u2", count=int.from_bytes(tag[8:12]), offset=12)
        if len(table) > 1:
            return np.asarray(np.interp(signal, np.linspace(0, 1, len(table)), table / 65535))
        return np.asarray(signal ** (int(table[0]) / 256 if len(table) else 1))
    parameters = [value / 65536 for (value,) in struct.iter_unpack(">i", tag[12:32])]
    gamma, scale, offset, slope, threshold = parameters if tag[9] == 3 else (parameters[0], 1, 0, 0, 0)
    return np.where(signal >= threshold, (scale * signal + offset) ** gamma, slope * signal)


def _read_tone_curves(icc_profile: bytes) -> NDArray[np.uint16]:
    """Return the 16-bit linear level of each 8-bit level and channel, as OpenCV's lookup table [256, 1, 3]."""
    start = _TAG_COUNT_OFFSET + 4
    end = start + _TAG_ENTRY.size * int.from_bytes(icc_profile[_TAG_COUNT_OFFSET:start])
    tags = {name: slice(offset, offset + size) for name, offset, size in _TAG_ENTRY.iter_unpack(icc_profile[start:end])}
    curves = np.stack([_evaluate_tone_curve(icc_profile[tags[name]]) for name in _CURVE_TAGS], axis=1)
    levels = np.rint(curves.clip(0, 1) * LINEAR_MAX)
    return np.asarray(levels, np.uint16).reshape(256, 1, 3)


def _read_rgb_to_xyz(profile: Any) -> NDArray[Any]:
    return np.array([profile.red_colorant[0], profile.green_colorant[0], profile.blue_colorant[0]]).T


def _apply_curves_and_matrix(tone_curves: NDArray[Any], matrix: NDArray[Any], pixels: NDArray[Any]) -> NDArray[Any]:
    converted = np.empty(pixels.shape, np.uint8)
    for rows in split_rows(pixels.shape[1], pixels.shape[0]):
        # `cv2.transform` saturates, which clips the colors outside sRGB's gamut.
        cv2.LUT(cv2.transform(cv2.LUT(pixels[rows], tone_curves), matrix), _SRGB_TABLE, converted[rows])
    return converted


def _apply_little_cms(transform: ImageCms.ImageCmsTransform, pixels: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(transform.apply(convert_array_to_image(pixels, transform.input_mode)))


def convert_array_to_image(pixels: NDArray[Any], mode: str) -> Image.Image:
    """Return contiguous uint8 `pixels` [height, width, ...] as an image in `mode`, which is L, RGB or CMYK."""
    return Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)


@lru_cache(maxsize=16)
def build_icc_transform(icc_profile: bytes, mode: str) -> ColorTransform | None:
    """Return the transform to sRGB, or None if `icc_profile` is corrupt, is not for `mode` or is equivalent to sRGB."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        transform = partial(_apply_little_cms, ImageCms.buildTransform(source_profile, _SRGB_PROFILE, mode, "RGB"))
    except (OSError, ImageCms.PyCMSError):
        return None
    # Many different profiles describe sRGB, so the comparison is of their effect on random colors.
    colors = np.random.default_rng(0).integers(0, 256, (1, _TEST_COLOR_COUNT, Image.getmodebands(mode)), np.uint8)
    expected = transform(colors).astype(np.int16)
    if np.abs(expected - np.asarray(convert_array_to_image(colors, mode).convert("RGB"))).max() <= _MAX_ROUNDING_ERROR:
        return None
    # Any other kind of profile lacks a tag that is read here, or gives different colors.
    with suppress(LookupError, TypeError, ValueError, struct.error), np.errstate(all="ignore"):
        matrix = np.linalg.solve(_read_rgb_to_xyz(_SRGB_PROFILE), _read_rgb_to_xyz(source_profile.profile))
        fast_transform = partial(_apply_curves_and_matrix, _read_tone_curves(icc_profile), matrix)
        if mode == "RGB" and np.abs(expected - fast_transform(colors)).max() <= _MAX_ROUNDING_ERROR:
            return fast_transform
    return transform
