"""Handles two types of PNG chunk before Pillow does: it rejects a file with large text chunks, and ignores `cICP`."""

import struct
from collections.abc import Iterator

from PIL import PngImagePlugin

from deformserve.models.preprocessing.cicp import CodePoints

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEADER = struct.Struct(">I4s")
_CRC_SIZE = 4
_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
# ImageMagick stores EXIF, and so the orientation, as text under this keyword.
_EXIF_KEYWORD = b"Raw profile type exif\0"

# This bounds the compressed chunks that remain, EXIF and the ICC profile. Both can exceed Pillow's default of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start offset and end offset of each chunk before `IEND`."""
    start = len(SIGNATURE)
    while start + _CHUNK_HEADER.size <= len(data):
        length, chunk_type = _CHUNK_HEADER.unpack_from(data, start)
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            return
        end = start + _CHUNK_HEADER.size + length + _CRC_SIZE
        yield chunk_type, start, end
        start = end


def remove_text_chunks(data: bytes) -> bytes:
    """Return `data` without its text chunks other than EXIF, so that they are never decompressed."""
    parts, offset = [], 0
    for chunk_type, start, end in _iterate_chunks(data):
        if chunk_type in _TEXT_CHUNK_TYPES and not data.startswith(_EXIF_KEYWORD, start + _CHUNK_HEADER.size):
            if start > offset:
                parts.append(data[offset:start])
            offset = end
    return b"".join([*parts, data[offset:]])


def read_code_points(data: bytes) -> CodePoints | None:
    """Return the color space in the `cICP` chunk of `data`, or None if there is none before the pixel data."""
    for chunk_type, start, _ in _iterate_chunks(data):
        if chunk_type == b"cICP":
            return CodePoints(*struct.unpack_from("BB", data, start + _CHUNK_HEADER.size))
        if chunk_type == b"IDAT":
            break
    return None
