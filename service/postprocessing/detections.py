"""Selects the detections of a whole batch at once, because NumPy's cost on such small arrays is per call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import ResizeTransform
from deformserve.models.outputs import BOXES, COUNTS, LABELS, SCORES
from deformserve.service.postprocessing.coordinates import round_coordinates
from deformserve.service.schemas.results import Box

_UNIT_BOX = np.ones(4)


class Selection(NamedTuple):
    """One image's detections at or above its threshold, by descending score, in image pixels."""

    indices: NDArray[np.intp]
    """The position of each detection in the model's outputs."""
    label_ids: list[int]
    scores: list[float]
    boxes: list[Box]
    max_score: float
    """The highest score before the threshold, or 0 if the model returned no detection."""
    is_finite: bool
    """False if a score or a valid box is NaN or infinite, in which case no detection is selected."""


def select_detections(
    batch_outputs: Sequence[Outputs],
    transforms: Sequence[ResizeTransform],
    thresholds: Sequence[float | None],
    default_threshold: float,
) -> list[Selection]:
    """Return each image's selection. The three sequences have one entry for each image.

    Args:
        transforms: the resizes that produced the model's inputs.
        thresholds: minimum scores. None selects `default_threshold`.
    """
    # [N, K], [N, K, 4], [N, K] and [N].
    scores, boxes, label_ids, counts = (
        np.array([outputs[output.name] for outputs in batch_outputs]) for output in (SCORES, BOXES, LABELS, COUNTS)
    )
    is_valid = np.arange(scores.shape[1]) < counts[:, None]
    # The scores depend on every offset and bin, so these two outputs reveal a non-finite value in any other.
    is_finite = np.isfinite(scores).all(1) & np.isfinite(boxes).all((1, 2), where=is_valid[..., None])
    max_scores = scores.max(1, initial=0, where=is_valid)

    scores = scores.astype(np.float64).round(4)
    min_scores = np.array([default_threshold if threshold is None else threshold for threshold in thresholds])
    is_selected = is_valid & is_finite[:, None] & (scores >= min_scores[:, None])
    image_indices, indices = is_selected.nonzero()
    # The sort is stable, and `image_indices` is already sorted.
    indices = indices[np.lexsort((-scores[is_selected], image_indices))]
    scales = np.array([transform.map_to_original(_UNIT_BOX) for transform in transforms])
    selected_label_ids = label_ids[image_indices, indices].tolist()
    selected_scores = scores[image_indices, indices].tolist()
    selected_boxes = round_coordinates(boxes[image_indices, indices] * scales[image_indices])

    selections, start = [], 0
    for count, max_score, is_image_finite in zip(
        is_selected.sum(1).tolist(), max_scores.tolist(), is_finite.tolist(), strict=True
    ):
        rows = slice(start, start := start + count)
        columns = indices[rows], selected_label_ids[rows], selected_scores[rows], selected_boxes[rows]
        selections.append(Selection(*columns, max_score, is_image_finite))
    return selections
