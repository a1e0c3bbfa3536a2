"""Encodes an overlay as JPEG or PNG, with no metadata."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from deformserve.models.preprocessing import png
from deformserve.service.schemas.params import ImageFormat

_PNG_UP_FILTER = 2
_PNG_RGB_COLOR_TYPE = 2


def _encode_png(overlay: Image.Image) -> bytes:
    """Encode with one fixed filter and libdeflate, which is four times as fast as Pillow's adaptive filter and zlib."""
    from imagecodecs import deflate_encode

    rows = np.asarray(overlay).reshape(overlay.height, -1)
    # A scanline is its filter type, and then its difference from the row above, modulo 256.
    scanlines = np.empty((overlay.height, 1 + rows.shape[1]), np.uint8)
    scanlines[:, 0], scanlines[0, 1:] = _PNG_UP_FILTER, rows[0]
    np.subtract(rows[1:], rows[:-1], out=scanlines[1:, 1:])
    chunks = {
        b"IHDR": struct.pack(">IIBBxxx", *overlay.size, 8, _PNG_RGB_COLOR_TYPE),
        b"IDAT": deflate_encode(scanlines.reshape(-1).data, level=1),
        b"IEND": b"",
    }
    parts: list[bytes | bytearray | memoryview] = [png.SIGNATURE]
    for chunk_type, payload in chunks.items():
        checksum = zlib.crc32(payload, zlib.crc32(chunk_type))
        parts += len(payload).to_bytes(4), chunk_type, payload, checksum.to_bytes(4)
    return b"".join(parts)


def encode_overlay(overlay: Image.Image, image_format: ImageFormat) -> bytes:
    """Return the file for `overlay`, which is in mode RGB."""
    if image_format == "png":
        return _encode_png(overlay)
    overlay.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return buffer.getvalue()
