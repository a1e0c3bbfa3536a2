"""Distinguishes a truncated JPEG from one that lacks only its end marker. Pillow suppresses libjpeg's warnings."""

import re

import simplejpeg
from PIL import Image

from deformserve.models.preprocessing.jpeg_header import (
    END_OF_IMAGE,
    MARKER,
    PROGRESSIVE_FRAMES,
    SEQUENTIAL_FRAMES,
    START_OF_SCAN,
    iterate_segments,
)

_COEFFICIENT_COUNT = 64
_TRAILER_WARNING = "extraneous bytes before marker 0xd9"
_TRUNCATION_WARNING = re.compile("premature end|instead of RST", re.IGNORECASE)


def _extract_scans(data: bytes) -> bytes | None:
    """Return `data` through the scan that completes every component, with an end marker; None if there is none."""
    missing_coefficients: set[tuple[int, int]] = set()  # Component ID and coefficient index.
    is_progressive = False
    for marker_code, start, offset in iterate_segments(data):
        segment = data[start:offset]
        if marker_code in SEQUENTIAL_FRAMES + PROGRESSIVE_FRAMES:
            is_progressive = marker_code in PROGRESSIVE_FRAMES
            missing_coefficients = {
                (component, index) for component in segment[6::3] for index in range(_COEFFICIENT_COUNT)
            }
        elif marker_code == START_OF_SCAN and len(segment) > 3:
            first_index, last_index, approximation = segment[-3:] if is_progressive else (0, _COEFFICIENT_COUNT - 1, 0)
            # The low four bits count the bits of each coefficient that later scans supply.
            if not approximation & 0x0F:
                missing_coefficients -= {
                    (component, index) for component in segment[1:-3:2] for index in range(first_index, last_index + 1)
                }
            if not missing_coefficients:
                next_marker = MARKER.search(data, offset)
                # An interrupted download can end in zeros, which are valid Huffman codes. The first may be scan data.
                end = next_marker.start() if next_marker else len(data.rstrip(b"\0")) + 1
                return data[:end] + END_OF_IMAGE
    return None


def _get_first_warning(data: bytes, mode: str) -> str:
    """Return libjpeg's first warning or error in decoding `data` at its smallest scale, or an empty string."""
    try:
        simplejpeg.decode_jpeg(data, "CMYK" if mode == "CMYK" else "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def restore_end_marker(data: bytes, mode: str) -> bytes | None:
    """Return the scans of `data` followed by an end marker, or None unless they are complete."""
    if (scans := _extract_scans(data)) is None:
        return None
    warning = _get_first_warning(scans, mode)
    return scans if not warning or _TRAILER_WARNING in warning else None


def check_scans_complete(data: bytes, image: Image.Image) -> None:
    """Raise `OSError` if `image`, which Pillow decoded from `data` with no error, is truncated."""
    # The check decodes the file again, so it runs only on evidence of truncation: libjpeg fills a scan that a marker
    # interrupts with mid-gray, and decodes zero padding as pixels.
    is_corner_gray = set(image.crop((image.width - 1, image.height - 1, *image.size)).tobytes()) <= {127, 128}
    if is_corner_gray or (data.endswith(b"\0") and not data.rstrip(b"\0").endswith(END_OF_IMAGE)):
        warning = _get_first_warning(_extract_scans(data) or data, image.mode)
        if _TRUNCATION_WARNING.search(warning):
            raise OSError(warning)
