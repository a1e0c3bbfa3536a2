"""Scales samples of any numeric type to 8 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deformserve.models.errors import UnsupportedImageError
from deformserve.models.preprocessing.strips import split_rows

# A white level is inferred only if the maximum sample exceeds this fraction of it. Otherwise 12-bit values in a
# 32-bit file would be read as a nearly black 16-bit image.
_MIN_PEAK_FRACTION = 1 / 16


def _has_only_integers(samples: NDArray[Any]) -> bool:
    strips = (samples[rows] for rows in split_rows(samples.shape[1], samples.shape[0]))
    return samples.dtype.kind != "f" or all((strip == strip.round()).all() for strip in strips)


def infer_white_level(samples: NDArray[Any], bit_depth: int) -> int:
    """Return the value that represents white in `samples` [height, width, ...], which were stored at `bit_depth`.

    Raises:
        UnsupportedImageError: if the range of `samples` matches no conventional white level.
    """
    min_value, max_value, type_code = samples.min().item(), samples.max().item(), samples.dtype.kind
    type_max = 1 if type_code == "f" else (1 << (bit_depth - (type_code == "i"))) - 1
    if min_value >= 0 and type_code == "f" and max_value <= 1:
        return 1
    # Array libraries save 8-bit values in the array's dtype. Scaled from 16 bits or more, they would round to black.
    if min_value >= 0 and max_value <= 255 and bit_depth >= 16 and _has_only_integers(samples):
        return 255
    if type_code in "bu" and bit_depth <= 16:
        return type_max
    for level in (65535, type_max) if bit_depth > 16 else (type_max,):
        if min_value >= 0 and level * _MIN_PEAK_FRACTION < max_value <= level and _has_only_integers(samples):
            return level
    raise UnsupportedImageError(
        "unsupported_image",
        f"cannot infer a white level for {samples.dtype.name} samples from {min_value:g} to {max_value:g};"
        " save the image with unsigned 8-bit or 16-bit samples",
    )


def scale_to_uint8(samples: NDArray[Any], white_level: int, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    """Return `samples` [height, width, ...] scaled so that `white_level` is 255, in `out` if it is given."""
    scaled = np.empty(samples.shape, np.uint8) if out is None else out
    for rows in split_rows(samples.shape[1], samples.shape[0]):
        scaled[rows] = samples[rows] * np.float32(255 / white_level) + np.float32(0.5)
    return scaled
