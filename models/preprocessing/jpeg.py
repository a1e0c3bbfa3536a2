"""Decodes a JPEG into an array with libjpeg-turbo, which releases the GIL, at a reduced scale where that suffices."""

import io
import math
from contextlib import suppress

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from deformserve.models.preprocessing.jpeg_header import JpegHeader
from deformserve.models.preprocessing.jpeg_truncation import check_scans_complete, restore_end_marker
from deformserve.models.preprocessing.resize import Size

_Region = tuple[float, float, float, float]

# libjpeg-turbo also has 5/8, 6/8 and 7/8, but with no SIMD code, so they are slower than the full scale.
_REDUCED_SCALES = (1 / 8, 2 / 8, 3 / 8, 4 / 8)
_COLOR_SPACES = {"L": "GRAY", "RGB": "RGB", "CMYK": "CMYK"}


def _decode_with_turbojpeg(
    data: bytes, header: JpegHeader, min_size: Size, *, strict: bool
) -> tuple[NDArray[np.uint8], _Region]:
    """Raise `ValueError` on an error in `data`, or if `strict`, on a warning."""
    (width, height), (min_width, min_height) = header.size, min_size
    scale = next((scale for scale in _REDUCED_SCALES if width * scale >= min_width and height * scale >= min_height), 1)
    shape = math.ceil(height * scale), math.ceil(width * scale), Image.getmodebands(header.mode)
    # With `buffer`, the decoder rejects a frame that is larger than the header that `max_pixels` was checked against.
    pixels = simplejpeg.decode_jpeg(
        data,
        _COLOR_SPACES[header.mode],
        min_height=shape[0],
        min_width=shape[1],
        buffer=np.empty(shape, np.uint8),
        strict=strict,
    )
    if header.mode == "CMYK":
        # Adobe's convention stores inverted samples.
        np.invert(pixels, out=pixels)
    # A side of under 8 pixels has the same length at several scales, and the decoder takes the smallest.
    return pixels, (0, 0, min(width * scale, pixels.shape[1]), min(height * scale, pixels.shape[0]))


def _decode_with_pillow(data: bytes, header: JpegHeader, min_size: Size) -> tuple[NDArray[np.uint8], _Region]:
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
        if (image.size, image.mode) != (header.size, header.mode):
            raise ValueError("the JPEG header has conflicting frame segments")
        draft = image.draft(None, min_size)
        image.load()
        if not header.is_lossless:
            check_scans_complete(data, image)
        return np.asarray(image), (0, 0, *header.size) if draft is None else draft[1]


def decode_jpeg(data: bytes, header: JpegHeader, min_size: Size) -> tuple[NDArray[np.uint8], _Region]:
    """Decode `data` at the smallest efficient scale that covers `min_size`.

    Returns:
        uint8 [height, width, ...] in `header.mode`, and the region x1, y1, x2, y2 of it that is the image. A reduced
        scale rounds the size up, so the region can end within the last row and column.

    Raises:
        ValueError, OSError: if `data` is corrupt or truncated.
    """
    if not header.is_lossless:
        with suppress(ValueError):
            return _decode_with_turbojpeg(data, header, min_size, strict=True)
        if (restored_data := restore_end_marker(data, header.mode)) is not None:
            return _decode_with_turbojpeg(restored_data, header, min_size, strict=False)
    # Pillow also reads lossless files, unusual chroma subsampling, and headers that cause a warning.
    return _decode_with_pillow(data, header, min_size)
