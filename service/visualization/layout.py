"""Positions labels and the legend on an overlay."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Rectangle = Sequence[float]
"""x1, y1, x2, y2 in the overlay's pixels."""


def _compute_overlaps(starts: ArrayLike, length: float, intervals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return [M, N]: the overlap on one axis of `length` at each of `starts` [M] with each of `intervals` [N, 2]."""
    column = np.reshape(starts, (-1, 1))
    starts, ends = np.maximum(column, intervals[:, 0]), np.minimum(column + length, intervals[:, 1])
    return np.asarray(ends - starts).clip(0)


def find_least_occluding_rectangle(
    corners: Sequence[tuple[float, float]], size: tuple[float, float], occupied: Sequence[Rectangle]
) -> Rectangle:
    """Return the first rectangle of `size`, at one of the top left `corners`, that overlaps `occupied` least."""
    starts, obstacles = np.array(corners), np.reshape(occupied, (-1, 4))
    widths, heights = (_compute_overlaps(starts[:, axis], size[axis], obstacles[:, axis::2]) for axis in (0, 1))
    x, y = corners[int((widths * heights).sum(1).argmin())]
    return x, y, x + size[0], y + size[1]


def _list_candidates(
    preferred: Sequence[float], span: Sequence[float], length: int, limit: int, intervals: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return a label's candidate coordinates on one axis, and the distance of each from the nearest of `preferred`.

    They are `preferred`, then those at which the label touches the box's `span` and abuts one of `intervals`.
    Each is clamped so that the label's `length` is within `limit`.
    """
    abutting = np.concatenate([intervals[:, 0] - length, intervals[:, 1]])
    touching = abutting[(span[0] - length <= abutting) & (abutting <= span[1])]
    candidates = np.concatenate([np.round(preferred), touching]).clip(0, max(0, limit - length))
    return candidates, np.abs(candidates[:, None] - candidates[: len(preferred)]).min(1)


def find_label_rectangle(
    box: Rectangle, size: tuple[int, int], overlay_size: tuple[int, int], occupied: Sequence[Rectangle]
) -> Rectangle | None:
    """Return the rectangle of `size` that touches `box` nearest a corner and overlaps none of `occupied`, or None.

    The page's labels.js applies the same rule in the browser, where the threshold changes without a request.
    """
    (x1, y1, x2, y2), (width, height), obstacles = box, size, np.reshape(occupied, (-1, 4))
    corner_lefts, corner_tops = (x1, x2 - width), (y1 - height, y1, y2, y2 - height)
    lefts, x_distances = _list_candidates(corner_lefts, (x1, x2), width, overlay_size[0], obstacles[:, 0::2])
    tops, y_distances = _list_candidates(corner_tops, (y1, y2), height, overlay_size[1], obstacles[:, 1::2])
    areas = _compute_overlaps(tops, height, obstacles[:, 1::2]) @ _compute_overlaps(lefts, width, obstacles[:, 0::2]).T
    if areas.all():
        return None
    row, column = divmod(int(np.where(areas > 0, np.inf, y_distances[:, None] + x_distances).argmin()), len(lefts))
    left, top = float(lefts[column]), float(tops[row])
    return left, top, left + width, top + height
