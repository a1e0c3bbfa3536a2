"""Parses a JPEG's marker segments. Pillow's parser also builds every table, which holds the GIL ten times as long."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

SIGNATURE = b"\xff\xd8\xff"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = 0xDA
SEQUENTIAL_FRAMES, PROGRESSIVE_FRAMES = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
# Stuffed bytes, fill bytes and restart markers belong to a scan's data. 0x01 is a marker with no segment.
MARKER = re.compile(rb"\xff[^\x00\x01\xff\xd0-\xd7]")

_LOSSLESS_FRAMES = (0xC3, 0xCB)
_FRAMES = SEQUENTIAL_FRAMES + PROGRESSIVE_FRAMES + _LOSSLESS_FRAMES
_FRAME_HEADER = struct.Struct(">BHHB")
_MODES = {1: "L", 3: "RGB", 4: "CMYK"}
_APP1, _EXIF_PREFIX = 0xE1, b"Exif\0\0"
_APP2, _ICC_PREFIX = 0xE2, b"ICC_PROFILE\0"


class JpegHeader(NamedTuple):
    size: tuple[int, int]
    """Width and height in pixels, before orientation."""
    mode: str
    """Pillow's name for the components: L, RGB or CMYK."""
    is_lossless: bool
    exif: bytes
    """Empty if absent, as is `icc_profile`."""
    icc_profile: bytes


def iterate_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker code, and the payload's start and end offsets, of each segment before the end marker."""
    end = 2
    while (marker := MARKER.search(data, end)) and marker[0] != END_OF_IMAGE:
        offset = marker.end()
        end = offset + int.from_bytes(data[offset : offset + 2])
        yield marker[0][1], offset + 2, end


def _join_icc_chunks(chunks: list[bytes]) -> bytes:
    """Return the profile, or no bytes if a chunk is missing. Each chunk starts with its index and the chunk count."""
    is_complete = all(len(chunk) >= 2 and chunk[1] == len(chunks) for chunk in chunks)
    return b"".join(chunk[2:] for chunk in sorted(chunks)) if is_complete else b""


def read_jpeg_header(data: bytes) -> JpegHeader:
    """Parse the segments of `data` before its first scan. In an MPO file, they describe the first image.

    Raises:
        ValueError: if the header is truncated, or its frame is not one of 8-bit gray, color or CMYK pixels.
    """
    frames, exif_chunks, icc_chunks = [], [], []
    for marker_code, start, end in iterate_segments(data):
        if marker_code == START_OF_SCAN:
            break
        if marker_code in _FRAMES:
            frames.append((marker_code, data[start:end]))
        elif marker_code == _APP1 and data.startswith(_EXIF_PREFIX, start, end):
            exif_chunks.append(data[start + len(_EXIF_PREFIX) : end])
        elif marker_code == _APP2 and data.startswith(_ICC_PREFIX, start, end):
            icc_chunks.append(data[start + len(_ICC_PREFIX) : end])
    else:
        raise ValueError("the JPEG header ends before the first scan")
    if len(frames) != 1 or len(frames[0][1]) < _FRAME_HEADER.size:
        raise ValueError("the JPEG header must have exactly one complete frame segment")
    ((frame_code, frame),) = frames
    bit_depth, height, width, component_count = _FRAME_HEADER.unpack_from(frame)
    if bit_depth != 8 or component_count not in _MODES or not width or not height:
        raise ValueError(f"the JPEG frame has {width} x {height} pixels of {component_count} {bit_depth}-bit samples")
    return JpegHeader(
        (width, height),
        _MODES[component_count],
        frame_code in _LOSSLESS_FRAMES,
        b"".join(exif_chunks),
        _join_icc_chunks(icc_chunks),
    )
