"""Validates a job, and decodes its image into the model's input."""

import time
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from deformserve.export.bundle import Manifest
from deformserve.models.geometry import ResizeTransform
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.service.messages import InferenceJob, Timings
from deformserve.service.schemas.errors import BadRequestError, translate_image_errors
from deformserve.service.schemas.model_info import check_params
from deformserve.service.schemas.params import DetectParams
from deformserve.service.worker.pixel_budget import PixelBudget


@dataclass(slots=True)
class DecodedJob:
    """A job whose image is ready for the model."""

    job: InferenceJob
    pixels: NDArray[Any]
    """RGB uint8 [height, width, 3], resized and not padded."""
    transform: ResizeTransform
    timings: Timings
    is_large: bool


def _check_pixel_bounds(params: DetectParams, width: int, height: int) -> None:
    for x, y in params.pixels:
        if x > width or y > height:
            raise BadRequestError("pixel_outside_photo", f"pixel {x:g},{y:g} is outside the {width} x {height} image")


class Preprocessor:
    """Thread-safe. Its methods raise `RequestError` for invalid parameters or an invalid image."""

    def __init__(self, manifest: Manifest, pixel_budget: PixelBudget) -> None:
        self._manifest, self._pixel_budget = manifest, pixel_budget

    def check_decoded_job(self, decoded_job: DecodedJob) -> None:
        """Validate the parameters of a job that a `DecodePool` has decoded."""
        check_params(decoded_job.job.params, self._manifest.output_schema)
        _check_pixel_bounds(decoded_job.job.params, *decoded_job.transform.original_size)

    @translate_image_errors()
    def open_image(self, job: InferenceJob) -> EncodedImage:
        """Validate the job's parameters, and parse its image's header."""
        # The API process validated them too, but the model may have been reloaded since.
        check_params(job.params, self._manifest.output_schema)
        return EncodedImage(job.image, self._pixel_budget.max_pixels)

    @translate_image_errors()
    def decode_image(self, job: InferenceJob, image: EncodedImage | None = None) -> DecodedJob:
        """Decode and resize the job's image. `image` is the result of `open_image(job)`, if the caller has it."""
        started_at, input_spec = time.perf_counter(), self._manifest.spec.input
        image = image or self.open_image(job)
        with self._pixel_budget.reserve_pixels(image):
            pixels, original_size = image.decode_resized(input_spec)
        _check_pixel_bounds(job.params, *original_size)
        timings = Timings(decode_seconds=time.perf_counter() - started_at)
        transform = input_spec.compute_resize(*original_size)
        return DecodedJob(job, pixels, transform, timings, self._pixel_budget.is_large_image(image))
