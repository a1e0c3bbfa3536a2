"""Traces the sampling points of units (output cells) back through the deformable layers."""

from collections.abc import Sequence

import numpy as np

from deformserve.models.geometry import ResizeTransform
from deformserve.service.postprocessing.coordinates import map_canvas_to_image
from deformserve.service.postprocessing.offset_fields import OffsetField, Points
from deformserve.service.schemas.results import DilationMap, LayerSampling, Sampling


def trace_sampling_points(
    start_points: Points, offset_fields: Sequence[OffsetField], transform: ResizeTransform
) -> list[Sampling]:
    """Trace the unit nearest each of `start_points` through `offset_fields`.

    A sampling point lies between cells, so the trace continues from the nearest cell. A point that is out of bounds
    reads zeros: its descendants keep their indices in the list, with zero offsets and weights.

    Args:
        start_points: [U, 2] in pixels of the canvas.
        offset_fields: those of consecutive layers, last layer first.

    Returns:
        One trace for each start point, in image pixels, with no bins.
    """
    start_field, unit_count = offset_fields[0], len(start_points)
    start_cells = start_field.clamp_cells(start_field.find_nearest_cells(start_points))
    units = start_field.layer.output_field.map_to_input(start_cells)
    samplings = [Sampling(unit, []) for unit in map_canvas_to_image(units, transform)]
    regular_points = points = units[:, None]
    for offset_field in offset_fields:
        layer = offset_field.layer
        taps, weights, valid_mask = offset_field.compute_sampling_points(offset_field.find_nearest_cells(points))
        points = layer.input_field.map_to_input(taps).reshape(unit_count, -1, 2)
        regular_taps = offset_field.compute_regular_grid(offset_field.find_nearest_cells(regular_points))
        regular_points = layer.input_field.map_to_input(regular_taps).reshape(points.shape)
        # The mean excludes filters that are out of bounds, unless all of a unit's filters are.
        mean_mask = valid_mask | ~valid_mask.any(1, keepdims=True)
        values_by_unit = zip(
            np.average(offset_field.compute_effective_dilation(taps), 1, weights=mean_mask).round(3).tolist(),
            map_canvas_to_image(regular_points, transform),
            map_canvas_to_image(points, transform),
            weights.reshape(unit_count, -1).round(3).tolist(),
            strict=True,
        )
        for sampling, unit_values in zip(samplings, values_by_unit, strict=True):
            sampling.layers.append(LayerSampling(layer.name, layer.input_field.stride, *unit_values))
    return samplings


def compute_dilation_map(offset_field: OffsetField, transform: ResizeTransform) -> DilationMap:
    """Return the effective dilation of every unit of `offset_field` up to the image's right and bottom edges."""
    output_field = offset_field.layer.output_field
    last_pixel = np.add(transform.canvas_origin, transform.resized_size) - 1.0
    last_column, last_row = offset_field.clamp_cells(np.floor(output_field.map_to_cells(last_pixel)))
    cells = np.stack(np.meshgrid(np.arange(last_column + 1), np.arange(last_row + 1)), 2)
    values = offset_field.compute_effective_dilation(offset_field.compute_sampling_points(cells)[0]).round(3).tolist()
    origin = map_canvas_to_image(np.full(2, output_field.center_offset), transform)
    # The step is not rounded, because a client multiplies it by indices in the hundreds.
    step_x, step_y = transform.map_to_original(np.full(2, float(output_field.stride))).tolist()
    return DilationMap(offset_field.layer.name, origin, (step_x, step_y), values)
