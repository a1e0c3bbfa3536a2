"""Converts the model's outputs for one image into a serialized result or an overlay."""

import time

import msgspec

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Outputs
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.service.messages import JobResult
from deformserve.service.postprocessing.detections import Selection
from deformserve.service.postprocessing.results import build_result
from deformserve.service.schemas.errors import PayloadTooLargeError, translate_image_errors
from deformserve.service.schemas.params import MAX_RESPONSE_MB, DetectParams
from deformserve.service.schemas.results import Result
from deformserve.service.visualization.overlay import draw_overlay
from deformserve.service.visualization.viewport import compute_viewport, render_background
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.preprocessor import DecodedJob


def _check_result_size(body: bytes, image_count: int) -> None:
    if len(body) * image_count > MAX_RESPONSE_MB << 20:
        raise PayloadTooLargeError(
            "answer_too_large",
            f"result is {len(body) / 2**20:.1f} MB; the limit is {MAX_RESPONSE_MB} MB divided by {image_count} images:"
            " send fewer images, or reduce detections, depth or overlay_size",
        )


def _remove_unrequested_fields(result: Result, params: DetectParams) -> None:
    """Remove the fields that were computed only to draw the overlay."""
    if not params.dilation:
        result.dilation = None
    if not params.offsets:
        for detection in result.detections:
            detection.sampling = None


class Postprocessor:
    """Thread-safe. It must use the same `pixel_budget` as the `Preprocessor`."""

    def __init__(self, manifest: Manifest, pixel_budget: PixelBudget) -> None:
        self._manifest, self._pixel_budget = manifest, pixel_budget

    @translate_image_errors()
    def postprocess_outputs(
        self, decoded_job: DecodedJob, outputs: Outputs, selection: Selection | None = None
    ) -> JobResult:
        """Build the job's result from the `outputs` for its image. Raise `RequestError` if it is too large.

        `selection` is as for `build_result`.
        """
        job, params = decoded_job.job, decoded_job.job.params
        result = build_result(job.name, outputs, decoded_job.transform, self._manifest, params, selection)
        if params.needs_overlay:
            started_at = time.perf_counter()
            # The image is decoded again, so that queued jobs keep only their resized pixels.
            image = EncodedImage(job.image, self._pixel_budget.max_pixels)
            with self._pixel_budget.reserve_pixels(image):
                result.overlay_box = compute_viewport(result, params)
                result.overlay = draw_overlay(render_background(image, result, params), result, params)
            decoded_job.timings.draw_seconds = time.perf_counter() - started_at
            if params.response_image_format is not None:
                return JobResult(job.id, result.overlay, decoded_job.timings)
            _remove_unrequested_fields(result, params)
        body = msgspec.json.encode(result)
        _check_result_size(body, params.images)
        return JobResult(job.id, body, decoded_job.timings)
