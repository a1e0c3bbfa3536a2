"""Each detector family provides the sampling data and the views that its layers support, and rejects the others."""

from functools import cache
from typing import get_args

import msgspec
import numpy as np
import pytest

from deformserve.export.bundle import Manifest
from deformserve.models.migrations import BUNDLE_FORMAT_VERSION
from deformserve.service.messages import InferenceJob
from deformserve.service.schemas.errors import BadRequestError
from deformserve.service.schemas.model_info import describe_model
from deformserve.service.schemas.params import DetectParams, View
from deformserve.service.schemas.results import Result
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.postprocessor import Postprocessor
from deformserve.service.worker.preprocessor import Preprocessor
from tests.support.image_outputs import compute_image_outputs
from tests.support.images import make_encoded_image
from tests.support.tiny import FAMILIES, build_tiny_detector

ENCODED_IMAGE = make_encoded_image(size=(400, 280))
DEFORMABLE_LAYER_VIEWS = {"points", "dilation"}
VIEWS_BY_FAMILY = {
    "spp-net": {"pyramid"},
    "faster-rcnn": DEFORMABLE_LAYER_VIEWS | {"bins", "sampling"},
    "r-fcn": DEFORMABLE_LAYER_VIEWS | {"bins", "sampling"},
    "cascade": DEFORMABLE_LAYER_VIEWS | {"bins", "sampling"},
    "atss": DEFORMABLE_LAYER_VIEWS,
}


@cache
def build_family_detector(family):
    return build_tiny_detector(spec=FAMILIES[family])


def build_manifest(family):
    detector = build_family_detector(family)
    return Manifest(BUNDLE_FORMAT_VERSION, detector.spec, detector.output_schema, (), {})


def detect_objects(family, **param_values):
    """Run the worker's preprocessing and postprocessing around the eager model, and return the result."""
    manifest, pixel_budget, params = (
        build_manifest(family),
        PixelBudget(10**7),
        DetectParams(threshold=0, **param_values),
    )
    decoded_job = Preprocessor(manifest, pixel_budget).decode_image(InferenceJob(0, None, params, ENCODED_IMAGE))
    outputs = compute_image_outputs(
        build_family_detector(family),
        decoded_job.pixels,
        decoded_job.transform.padded_size,
        params.needs_sampling_outputs,
    )
    job_result = Postprocessor(manifest, pixel_budget).postprocess_outputs(decoded_job, outputs)
    return msgspec.json.decode(job_result.body, type=Result)


@pytest.mark.parametrize("family", FAMILIES)
def test_worker_draws_supported_views_and_rejects_the_others(family):
    supported_views = VIEWS_BY_FAMILY[family] | {"overview", "boxes", "photo"}
    model_info = describe_model(build_manifest(family), [])
    assert set(model_info.views) == supported_views
    assert not model_info.refines_only
    for zoom in (False, True):
        overlays = {detect_objects(family, overlay=True, view=view, zoom=zoom).overlay for view in supported_views}
        assert len(overlays) == len(supported_views)
    for view in set(get_args(View)) - supported_views:
        with pytest.raises(BadRequestError, match="does not support"):
            detect_objects(family, overlay=True, view=view)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_corresponds_to_its_detection(family):
    schema, result = build_family_detector(family).output_schema, detect_objects(family, offsets=True, depth=3)
    assert len(result.detections) > 3
    for detection in result.detections:
        sampling, (x1, y1, x2, y2) = detection.sampling, detection.box
        start_index = schema.trace_starts[sampling.level] if schema.trace_starts else len(schema.layers) - 1
        expected_layers = schema.layers[: start_index + 1][::-1][:3]
        assert [layer.name for layer in sampling.layers] == [layer.name for layer in expected_layers]
        assert [len(layer.points) for layer in sampling.layers] == [9, 81, 729][: len(expected_layers)]
        if expected_layers:
            cell_size = expected_layers[0].output_field.stride * 400 / 128
            assert np.abs(np.subtract(sampling.unit, ((x1 + x2) / 2, (y1 + y2) / 2))).max() <= cell_size
            assert (set(sampling.layers[0].weights) == {1}) != expected_layers[0].modulated
        assert (sampling.bins is None) == (family == "atss")
        if sampling.bins is not None:
            assert (sampling.bins.shifted == sampling.bins.regular) == (family == "spp-net")
        assert [len(level.cells) for level in sampling.pyramid] == ([36, 9, 4, 1] if family == "spp-net" else [])
    assert len({detection.sampling.level for detection in result.detections}) > 1 or not schema.trace_starts


def test_offset_groups_have_different_sampling_points():
    first_group, second_group = (
        detect_objects("r-fcn", pixels=((200, 140),), group=group).pixels[0].layers[0] for group in (0, 1)
    )
    assert first_group.regular == second_group.regular and first_group.points != second_group.points
    with pytest.raises(BadRequestError, match="last offset group is 1"):
        detect_objects("r-fcn", group=2)
    with pytest.raises(BadRequestError, match="no deformable convolution"):
        detect_objects("spp-net", pixels=((1, 1),))
