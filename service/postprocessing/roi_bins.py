"""Extracts the RoI bins and the pyramid cells that the model pooled for each detection."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import ResizeTransform
from deformserve.models.outputs import REGULAR_BINS, SHIFTED_BINS, OutputSchema
from deformserve.service.postprocessing.coordinates import map_to_image
from deformserve.service.schemas.results import Bins, PyramidLevel


def _compute_pyramid_cells(bins: NDArray[Any], level_size: int) -> NDArray[Any]:
    """Return the bounds [R, level_size**2, 4] of the blocks of `bins` [R, rows, columns, 4] that an SPP level pools."""
    # With x2 and y2 negated, one minimum computes all four bounds.
    bounds = bins * (signs := np.array([1, 1, -1, -1], bins.dtype))
    for axis in (1, 2):
        bin_count = bounds.shape[axis]
        windows = [
            range(cell * bin_count // level_size, -(-(cell + 1) * bin_count // level_size))
            for cell in range(level_size)
        ]
        bounds = np.stack([bounds.take(window, axis).min(axis) for window in windows], axis)
    return np.asarray(bounds * signs).reshape(len(bins), -1, 4)


def extract_roi_bins(
    outputs: Outputs, detection_indices: NDArray[np.intp], schema: OutputSchema, transform: ResizeTransform
) -> list[tuple[Bins | None, list[PyramidLevel]]]:
    """Return the bins and the pyramid levels, in image pixels, for each of `detection_indices` [R] into `outputs`.

    They are None and an empty list if the model has no RoI pooling.
    """
    roi_count = len(detection_indices)
    if schema.bins is None:
        return [(None, [])] * roi_count
    regular = outputs[REGULAR_BINS.name][detection_indices]
    if schema.bins == "grid":
        shifted = outputs[SHIFTED_BINS.name][detection_indices]
        levels = [_compute_pyramid_cells(shifted, size) for size in schema.pyramid]
    else:
        shifted = regular
        levels = np.split(regular[:, :, 0], list(itertools.accumulate(size**2 for size in schema.pyramid[:-1])), 1)
    bins_by_roi = map(Bins, *(map_to_image(boxes.reshape(roi_count, -1, 4), transform) for boxes in (regular, shifted)))
    cells_by_level = [map_to_image(level, transform) for level in levels]
    return [
        (roi_bins, list(map(PyramidLevel, schema.pyramid, roi_cells)))
        for roi_bins, *roi_cells in zip(bins_by_roi, *cells_by_level, strict=True)
    ]
