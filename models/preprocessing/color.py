"""Converts any pixel format and color space to opaque 8-bit sRGB."""

import numpy as np
from PIL import Image

from deformserve.models.preprocessing.cicp import CodePoints, convert_code_points_to_srgb
from deformserve.models.preprocessing.icc import build_icc_transform
from deformserve.models.preprocessing.samples import infer_white_level, scale_to_uint8

_WHITE_LEVEL = 255


def _scale_high_bit_depth_gray(image: Image.Image) -> Image.Image:
    """Return `image`, of mode I, I;16 or F, in mode L. Pillow's own conversion would clip its samples at 255."""
    samples = np.asarray(image)
    gray = scale_to_uint8(samples, infer_white_level(samples, 8 * samples.itemsize))
    if (transparent_value := image.info.get("transparency")) is not None:
        gray[samples == transparent_value] = _WHITE_LEVEL
    return Image.fromarray(gray)


def convert_to_opaque_uint8(image: Image.Image) -> Image.Image:
    """Return `image` in mode L, RGB or CMYK, with any alpha composited over white."""
    if image.mode.startswith(("I", "F")):
        return _scale_high_bit_depth_gray(image)
    opaque_mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        foreground = image.convert(f"{opaque_mode}A")
        composite = Image.new(opaque_mode, image.size, "white")
        composite.paste(foreground, mask=foreground)
        return composite
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert(opaque_mode)


def convert_to_srgb(image: Image.Image, color_profile: object) -> Image.Image:
    """Return `image` in mode RGB and the sRGB color space.

    Args:
        image: in mode L, RGB or CMYK.
        color_profile: the bytes of an ICC profile, or `CodePoints`. Any other value means sRGB.
    """
    if isinstance(color_profile, bytes) and (transform := build_icc_transform(color_profile, image.mode)) is not None:
        return Image.fromarray(transform(np.asarray(image)))
    rgb_image = image if image.mode == "RGB" else image.convert("RGB")
    return convert_code_points_to_srgb(rgb_image, color_profile) if isinstance(color_profile, CodePoints) else rgb_image
