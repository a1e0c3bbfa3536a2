"""Extracts what a model reports for each detection itself: its unit, box points, SPP windows and attention points."""

import numpy as np
from numpy.typing import NDArray

from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import AttentionGeometry, ResizeTransform, SppGeometry
from deformserve.models.outputs import ATTENTION_POINTS, ATTENTION_WEIGHTS, BOX_POINTS, UNITS, OutputSchema
from deformserve.service.postprocessing.coordinates import map_canvas_to_image
from deformserve.service.postprocessing.offset_fields import Points
from deformserve.service.schemas.results import AttentionLayer, AttentionLevel, Sampling, Window


def _list_windows(unit: Points, spp: SppGeometry, transform: ResizeTransform) -> list[Window]:
    """Return the windows around the SPP block's cell that is nearest `unit` [2]."""
    last_cell = np.array(transform.padded_size) // spp.field.stride - 1
    cell = np.floor(spp.field.map_to_cells(unit) + 0.5).clip(0, last_cell)
    corners = cell + np.multiply.outer(np.array(spp.kernels) / 2, [[-1, -1], [1, 1]])
    boxes = map_canvas_to_image(spp.field.map_to_input(corners).reshape(-1, 4), transform)
    return list(map(Window, spp.kernels, boxes))


def _list_attention_layers(
    outputs: Outputs, index: int, geometry: AttentionGeometry, transform: ResizeTransform, layer_name: str | None
) -> list[AttentionLayer]:
    """Return the decoder layer `layer_name` of detection `index`, or if there is none, every layer from the last."""
    layers = []
    for layer_index, name in reversed(list(enumerate(geometry.layer_names))):
        if name == layer_name or layer_name not in geometry.layer_names:
            points = map_canvas_to_image(outputs[ATTENTION_POINTS.name][index, layer_index], transform)
            weights = outputs[ATTENTION_WEIGHTS.name][index, layer_index].astype(np.float64).round(4).tolist()
            layers.append(AttentionLayer(name, list(map(AttentionLevel, geometry.strides, points, weights))))
    return layers


def add_detection_points(
    samplings: list[Sampling],
    outputs: Outputs,
    detection_indices: NDArray[np.intp],
    schema: OutputSchema,
    transform: ResizeTransform,
    layer_name: str | None,
) -> None:
    """Complete `samplings`, which has an entry for each of `detection_indices` into `outputs`."""
    has_units, has_box_points = UNITS in schema.outputs, BOX_POINTS in schema.outputs
    for sampling, index in zip(samplings, detection_indices.tolist(), strict=True):
        if has_units and sampling.unit is None:
            sampling.unit = map_canvas_to_image(outputs[UNITS.name][index], transform)
        if has_box_points:
            sampling.box_points = map_canvas_to_image(outputs[BOX_POINTS.name][index], transform)
        if schema.spp is not None:
            sampling.windows = _list_windows(outputs[UNITS.name][index].astype(np.float64), schema.spp, transform)
        if schema.attention is not None:
            sampling.attention = _list_attention_layers(outputs, index, schema.attention, transform, layer_name)
