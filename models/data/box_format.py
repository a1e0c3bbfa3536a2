"""Detects annotation files whose boxes are not [x, y, width, height] in pixels."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOX_FORMAT = "bbox must be [x, y, width, height] in pixels"

# A normalized box that extends past its image has values slightly above 1.
_MAX_NORMALIZED_VALUE = 1.5
# A file with fewer boxes than this can match another format by chance.
_MIN_CONCLUSIVE_COUNT = 10
_MIN_OVERFLOW_FRACTION = 0.1


class FormatMismatch(NamedTuple):
    description: str
    example_index: int


def _find_normalized_box(boxes: NDArray[np.float64], image_indices: NDArray[np.int64]) -> int | None:
    is_small = np.abs(boxes).max(1) <= _MAX_NORMALIZED_VALUE
    # A merged file may be normalized in some images only. [0, 0, 1, 1] alone is a common placeholder.
    is_normalized = ~np.isin(image_indices, image_indices[~is_small]) & (is_small.all() | (boxes % 1 != 0).any(1))
    return int(is_normalized.argmax()) if is_normalized.any() else None


def detect_format_mismatch(
    boxes: NDArray[np.float64],
    areas: NDArray[np.float64],
    image_indices: NDArray[np.int64],
    image_sizes: NDArray[np.int64],
) -> FormatMismatch | None:
    """Return the other box format that the values fit, if there is evidence against COCO's.

    Args:
        boxes: [N, 4] `bbox` values, whose last two are positive. N is at least 1.
        areas: [N] `area` values, or NaN.
        image_indices: [N] indices into `image_sizes`.
        image_sizes: [images, 2] widths and heights.
    """
    if (index := _find_normalized_box(boxes, image_indices)) is not None:
        return FormatMismatch("normalized to 0..1", index)
    first_pairs, second_pairs, sizes = boxes[:, :2], boxes[:, 2:], image_sizes[image_indices]
    # Tools round coordinates, or count pixels from 1.
    margins = np.maximum(1, 0.01 * sizes)

    def fits_image(top_left: NDArray[np.float64], bottom_right: NDArray[np.float64]) -> bool:
        return bool(((top_left >= -margins) & (top_left <= bottom_right) & (bottom_right <= sizes + margins)).all())

    overflows = (first_pairs + second_pairs > sizes + margins).any(1)
    overflows_often = overflows.mean() >= _MIN_OVERFLOW_FRACTION
    if fits_image(first_pairs, second_pairs):
        area_confirms_coco = np.isclose(areas, second_pairs.prod(1), rtol=0.01)
        area_confirms_corners = np.isclose(areas, (second_pairs - first_pairs).prod(1), rtol=0.01) & ~area_confirms_coco
        # A converter may compute `area` from the wrong values, so it outweighs overflow only in a small file.
        is_coco = len(boxes) < _MIN_CONCLUSIVE_COUNT and area_confirms_coco.all()
        if area_confirms_corners.all() or (overflows_often and not is_coco):
            return FormatMismatch("[x1, y1, x2, y2]", int(overflows.argmax()))
    if (
        overflows_often
        and overflows.sum() >= _MIN_CONCLUSIVE_COUNT
        and fits_image(first_pairs - second_pairs / 2, first_pairs + second_pairs / 2)
    ):
        return FormatMismatch("[center x, center y, width, height]", int(overflows.argmax()))
    return None
