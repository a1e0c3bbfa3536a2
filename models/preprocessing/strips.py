"""Bounds the floating-point temporaries of a conversion, which for a whole image could take gigabytes."""

from collections.abc import Iterator

_PIXELS_PER_STRIP = 1 << 18


def split_rows(width: int, height: int) -> Iterator[slice]:
    """Yield slices that cover the rows of a `width` x `height` image, each of about `_PIXELS_PER_STRIP` pixels."""
    row_count = max(1, _PIXELS_PER_STRIP // width)
    return (slice(top, top + row_count) for top in range(0, height, row_count))
