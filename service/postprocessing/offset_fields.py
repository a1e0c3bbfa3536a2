"""Computes a deformable layer's sampling points from the offsets and modulation that the model returned."""

import numpy as np
from numpy.typing import NDArray

from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import DeformableLayer

Points = NDArray[np.float64]
"""[..., 2] as (x, y)."""


class OffsetField:
    """One offset group of one layer, for one image. Every `cells` argument has integer positions in its output."""

    def __init__(self, outputs: Outputs, layer: DeformableLayer, group: int) -> None:
        self.layer, tap_count = layer, layer.kernel_geometry.kernel**2
        offsets = outputs[layer.offset_output]
        _, height, width = offsets.shape
        self._last_cell = width - 1, height - 1
        # [height, width, taps, 2] as (dx, dy). The model's pairs are (dy, dx).
        self._offsets = offsets.reshape(-1, tap_count, 2, height, width)[group, :, ::-1].transpose(2, 3, 0, 1)
        modulation = outputs[layer.modulation_output] if layer.modulated else np.broadcast_to(1.0, offsets[::2].shape)
        self._modulation = modulation.reshape(-1, tap_count, height, width)[group].transpose(1, 2, 0)

    def find_nearest_cells(self, points: Points) -> Points:
        """Return the output cell nearest each of `points`, which are in input pixels. It can be out of bounds."""
        return np.floor(self.layer.output_field.map_to_cells(points) + 0.5)

    def clamp_cells(self, cells: Points) -> Points:
        """Return `cells` clamped to the bounds of the output feature map."""
        return cells.clip(0, self._last_cell)

    def compute_regular_grid(self, cells: Points) -> Points:
        """Return the sampling points [..., taps, 2] of `cells` with zero offsets, in cells of the layer's input."""
        geometry = self.layer.kernel_geometry
        tap_rows, tap_columns = np.divmod(np.arange(geometry.kernel**2, dtype=np.float64), geometry.kernel)
        return geometry.locate_tap(cells[..., None, :], np.stack([tap_columns, tap_rows], 1))

    def compute_sampling_points(self, cells: Points) -> tuple[Points, NDArray[np.float64], NDArray[np.bool_]]:
        """Apply the offsets to the regular grid of `cells`. A cell that is out of bounds has zero offsets and weights.

        Returns:
            The points [..., taps, 2] in cells of the layer's input, their modulation weights [..., taps], and whether
            each cell is in bounds [...].
        """
        clamped_cells = self.clamp_cells(cells)
        valid_mask = (cells == clamped_cells).all(-1)
        columns, rows = np.moveaxis(clamped_cells.astype(np.intp), -1, 0)
        valid_factor = valid_mask[..., None].astype(np.float64)
        points = self.compute_regular_grid(cells) + self._offsets[rows, columns] * valid_factor[..., None]
        return points, self._modulation[rows, columns] * valid_factor, valid_mask

    def compute_effective_dilation(self, points: Points) -> NDArray[np.float64]:
        """Return the mean distance [...] in cells between adjacent points of each filter in `points` [..., taps, 2]."""
        kernel = self.layer.kernel_geometry.kernel
        filters = (points[..., 0] + 1j * points[..., 1]).reshape(*points.shape[:-2], kernel, kernel)
        column_spacing, row_spacing = (np.abs(np.diff(filters, axis=axis)).mean((-2, -1)) for axis in (-1, -2))
        return np.asarray((column_spacing + row_spacing) / 2)
