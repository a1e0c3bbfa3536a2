"""In-process detection, with the same parameter validation and processing stages as a service's worker."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Literal

import msgspec

from deformserve.client.detector import Detector
from deformserve.client.result import Result
from deformserve.export.bundle import open_verified_snapshot, read_manifest
from deformserve.export.runtime.backends import BackendName, Precision
from deformserve.export.runtime.batch import Batch
from deformserve.export.runtime.load import load_first_usable
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.service.default_bundle import find_bundle
from deformserve.service.engine.placement import compute_placements
from deformserve.service.messages import InferenceJob
from deformserve.service.schemas.model_info import Model, describe_model
from deformserve.service.schemas.params import Choices, convert_choices
from deformserve.service.schemas.validation import validate_params
from deformserve.service.settings import read_settings
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.postprocessor import Postprocessor
from deformserve.service.worker.preprocessor import Preprocessor


class LocalDetector(Detector):
    def __init__(
        self,
        bundle: str | os.PathLike[str] | None = None,
        *,
        size: int | None = None,
        device: str | None = None,
        runtime: Literal["auto", BackendName] | None = None,
        precision: Literal["auto", Precision] | None = None,
    ) -> None:
        """Verify and load a bundle, or the default detector, on one device. The arguments are as for `serve`."""
        settings = read_settings(
            bundle=bundle, size=size, device=device, runtime=runtime, precision=precision, workers=1
        )
        (placement,) = compute_placements(settings)
        manifest = read_manifest(bundle_directory := find_bundle(settings, placement.gpu))
        targets = list_candidate_targets(manifest.artifacts, placement.gpu, settings.runtime, settings.precision)
        with ExitStack() as stack:
            # Batches must be submitted from the thread that loaded the runtime.
            self._runtime_executor = stack.enter_context(ThreadPoolExecutor(1))
            snapshot, _ = stack.enter_context(open_verified_snapshot(bundle_directory, manifest, targets))
            target, self._runtime = self._runtime_executor.submit(
                load_first_usable, snapshot, targets, placement.thread_count
            ).result()
            self._exit_stack = stack.pop_all()
        self._model_info = describe_model(manifest, [target])
        pixel_budget = PixelBudget(settings.max_pixels)
        self._preprocessor = Preprocessor(manifest, pixel_budget)
        self._postprocessor = Postprocessor(manifest, pixel_budget)
        self._inflight_batches = threading.Semaphore(self._runtime.max_inflight_batches)
        self.concurrency = self._runtime.max_inflight_batches + placement.thread_count

    def model(self) -> Model:
        return self._model_info

    def close(self) -> None:
        self._exit_stack.close()

    def _detect_encoded(self, encoded_image: bytes, choices: Choices) -> Result:
        params = validate_params(convert_choices(choices))
        decoded_job = self._preprocessor.decode_image(InferenceJob(0, None, params, encoded_image))
        batch = Batch([decoded_job.pixels], decoded_job.transform.padded_size, [params.needs_sampling_outputs])
        with self._inflight_batches:
            wait_for_outputs = self._runtime_executor.submit(self._runtime.submit, batch).result()
            (outputs,) = wait_for_outputs()
        return msgspec.json.decode(self._postprocessor.postprocess_outputs(decoded_job, outputs).body, type=Result)
