"""Builds one image's result from the model's outputs.

A detection's index is its position in the outputs, and its rank is its position in the result, by descending score.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Outputs
from deformserve.models.geometry import ResizeTransform
from deformserve.models.outputs import BOXES, LEVELS, UNITS, OutputSchema
from deformserve.service.postprocessing.detection_points import add_detection_points
from deformserve.service.postprocessing.detections import Selection, select_detections
from deformserve.service.postprocessing.offset_fields import OffsetField
from deformserve.service.postprocessing.roi_bins import extract_roi_bins
from deformserve.service.postprocessing.sampling import compute_dilation_map, trace_sampling_points
from deformserve.service.schemas.errors import InferenceError
from deformserve.service.schemas.params import DetectParams
from deformserve.service.schemas.results import Detection, Result, Sampling


def _get_layer_index(schema: OutputSchema, params: DetectParams) -> int:
    """Return the index of `params.layer` in `schema.layers`, by default the last."""
    names = [layer.name for layer in schema.layers]
    return names.index(params.layer) if params.layer in names else len(names) - 1


def _list_offset_fields(
    outputs: Outputs, start_index: int, schema: OutputSchema, params: DetectParams
) -> list[OffsetField]:
    """Return the offset fields of up to `params.depth` layers, from layer `start_index` backward."""
    layers = schema.list_traced_layers(start_index)[: params.depth]
    # A head's layer can have more offset groups than the backbone's layers.
    return [OffsetField(outputs, layer, min(params.group, layer.groups - 1)) for layer in layers]


def _trace_detections(
    outputs: Outputs,
    detection_indices: NDArray[np.intp],
    schema: OutputSchema,
    transform: ResizeTransform,
    params: DetectParams,
) -> list[Sampling]:
    """Return the sampling points, bins and feature pyramid level for each of `detection_indices`."""
    detection_count = len(detection_indices)
    levels = outputs[LEVELS.name][detection_indices].tolist() if schema.trace_starts else [None] * detection_count
    start_indices = np.full(detection_count, _get_layer_index(schema, params))
    if schema.trace_starts and params.layer is None:
        start_indices = np.array(schema.trace_starts)[outputs[LEVELS.name][detection_indices]]
    if UNITS in schema.outputs:
        start_points = outputs[UNITS.name][detection_indices].astype(np.float64)
    else:
        centers = outputs[BOXES.name][detection_indices].astype(np.float64).reshape(-1, 2, 2).mean(1)
        start_points = centers + transform.canvas_origin
    samplings = [Sampling(None, []) for _ in detection_indices]
    for start_index in set(start_indices.tolist()):
        if offset_fields := _list_offset_fields(outputs, start_index, schema, params):
            (sampling_indices,) = np.nonzero(start_indices == start_index)
            traces = trace_sampling_points(start_points[sampling_indices], offset_fields, transform)
            for sampling_index, sampling in zip(sampling_indices, traces, strict=True):
                samplings[sampling_index] = sampling
    roi_bins = extract_roi_bins(outputs, detection_indices, schema, transform)
    for sampling, level, (bins, pyramid) in zip(samplings, levels, roi_bins, strict=True):
        sampling.level, sampling.bins, sampling.pyramid = level, bins, pyramid
    add_detection_points(samplings, outputs, detection_indices, schema, transform, params.layer)
    return samplings


def _list_traced_ranks(detection_count: int, params: DetectParams) -> Sequence[int]:
    """Return the ranks of the detections whose sampling the response or the overlay needs."""
    ranks = params.detections if params.offsets else params.highlighted_ranks
    return range(detection_count) if ranks is None else [rank for rank in ranks if rank < detection_count]


def build_result(
    name: str | None,
    outputs: Outputs,
    transform: ResizeTransform,
    manifest: Manifest,
    params: DetectParams,
    selection: Selection | None = None,
) -> Result:
    """Return the detections at or above the threshold by descending score, in image pixels.

    The result includes the sampling traces and the dilation map that `params` needs, as data or for an overlay.

    Args:
        name: the image's name in the request.
        outputs: the image's outputs by name, with no batch axis.
        transform: the resize that produced the model's input.
        selection: the image's entry from `select_detections`, if the caller ran it for a whole batch.

    Raises:
        InferenceError: if a score or a valid box is NaN or infinite.
    """
    if selection is None:
        (selection,) = select_detections([outputs], [transform], [params.threshold], manifest.spec.threshold)
    if not selection.is_finite:
        raise InferenceError(
            "non_finite_output", "the model's scores or boxes for this image are not finite; try --precision fp32"
        )
    indices, schema = selection.indices, manifest.output_schema
    labels = map(manifest.spec.labels.__getitem__, selection.label_ids)
    detections = list(map(Detection, labels, selection.label_ids, selection.scores, selection.boxes))
    result = Result(name, *transform.original_size, detections)
    if not params.needs_sampling_outputs:
        return result

    if ranks := _list_traced_ranks(len(indices), params):
        samplings = _trace_detections(outputs, indices[list(ranks)], schema, transform, params)
        for rank, sampling in zip(ranks, samplings, strict=True):
            detections[rank].sampling = sampling
    if params.pixels or params.needs_dilation_map:
        offset_fields = _list_offset_fields(outputs, _get_layer_index(schema, params), schema, params)
        if params.pixels:
            start_points = np.array(params.pixels) / transform.map_to_original(np.ones(2)) + transform.canvas_origin
            result.pixels = trace_sampling_points(start_points, offset_fields, transform)
        if params.needs_dilation_map:
            result.dilation = compute_dilation_map(offset_fields[0], transform)
    return result
