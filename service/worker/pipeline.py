"""A worker's threads: pools that decode and draw, one that submits batches, and one that collects outputs."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn

from deformserve.export.runtime.batch import Batch, Outputs, Runtime, is_out_of_memory
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.service.messages import (
    BatchStats,
    InferenceJob,
    JobCancelled,
    JobDeferred,
    JobFailed,
    JobResult,
    OutOfMemory,
    WorkerConfig,
)
from deformserve.service.observability.logs import request_id
from deformserve.service.postprocessing.detections import Selection, select_detections
from deformserve.service.postprocessing.drift import OffsetSampler
from deformserve.service.schemas.errors import RequestError, build_internal_error
from deformserve.service.worker.batcher import Batcher, BatchLimit
from deformserve.service.worker.connection import ApiConnection
from deformserve.service.worker.decode_pool import DecodePool
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.postprocessor import Postprocessor
from deformserve.service.worker.preprocessor import DecodedJob, Preprocessor
from deformserve.service.worker.thread_pool import ThreadPool

logger = logging.getLogger(__name__)

_IDLE_TIMEOUT_SECONDS = 0.05


class _SubmittedBatch(NamedTuple):
    decoded_jobs: list[DecodedJob]
    wait_for_outputs: Callable[[], list[Outputs]]
    started_at: float
    measures_offsets: bool
    """Whether the first image's offsets are measured for the `offset_cells` metric."""


def _build_job_failure(job: InferenceJob, error: Exception) -> JobFailed:
    """Return the outcome for `error`, which fails only `job`. Log an unexpected error with the job's request id."""
    if not isinstance(error, RequestError):
        token = request_id.set(job.request_id)
        logger.error("Unexpected error while processing an image", exc_info=error)
        request_id.reset(token)
        error = build_internal_error()
    return JobFailed(job.id, error.status, error.code, error.message)


class Pipeline:
    """Runs jobs, and sends exactly one `JobResult`, `JobFailed` or `JobCancelled` for each.

    A batch that runs out of memory is split. Any other error from the model terminates the process, because most
    CUDA errors are unrecoverable. The API process then retries the jobs.
    """

    def __init__(
        self,
        config: WorkerConfig,
        runtime: Runtime,
        batch_limit: BatchLimit,
        pixel_budget: PixelBudget,
        decode_pool: DecodePool | None,
        connection: ApiConnection,
    ) -> None:
        self._runtime, self._batch_limit, self._send = runtime, batch_limit, connection.send
        manifest = config.bundle.manifest
        self._pixel_budget, self._decode_pool = pixel_budget, decode_pool
        self._default_threshold = manifest.spec.threshold
        self._preprocessor = Preprocessor(manifest, self._pixel_budget)
        self._postprocessor = Postprocessor(manifest, self._pixel_budget)
        # At least two threads, so that one slow image does not block the others.
        self._thread_pool = ThreadPool(max(2, config.thread_count))
        # Large images take seconds to decode and block on the pixel budget, so they have their own threads and queue.
        self._large_image_pool = ThreadPool(config.thread_count)
        self._batcher: Batcher[DecodedJob] = Batcher(batch_limit.get_max_size)
        self._offset_sampler = OffsetSampler(manifest.layers)
        self._active_job_ids: set[int] = set()
        self._out_of_memory_job_ids: set[int] = set()
        """The jobs that ran out of memory in a batch of one."""
        self._submitted_batches: queue.SimpleQueue[_SubmittedBatch] = queue.SimpleQueue()
        self._inflight_batches = threading.Semaphore(runtime.max_inflight_batches)

    def submit_job(self, job: InferenceJob) -> None:
        """Queue `job` for decoding, without blocking."""
        self._active_job_ids.add(job.id)
        if self._decode_pool is None or not self._decode_pool.submit_job(job):
            self._thread_pool.submit_call(job, partial(self._route_job, job))

    def cancel_job(self, job_id: int) -> None:
        """Skip the job, unless it has already been submitted to the model."""
        self._active_job_ids.discard(job_id)

    def run(self) -> NoReturn:
        """Submit batches from the calling thread, which must be the one that warmed up the runtime."""
        threading.Thread(target=self._collect_outputs, daemon=True).start()
        if self._decode_pool is not None:
            threading.Thread(target=self._decode_pool.monitor_processes, daemon=True).start()
            threading.Thread(target=self._collect_decoded_jobs, args=(self._decode_pool,), daemon=True).start()
        while True:
            self._inflight_batches.acquire()
            decoded_jobs = self._wait_for_batch()
            started_at, measures_offsets = time.perf_counter(), self._offset_sampler.claim_sample()
            needs_sampling_outputs = [decoded_job.job.params.needs_sampling_outputs for decoded_job in decoded_jobs]
            needs_sampling_outputs[0] |= measures_offsets
            with self._requeue_on_out_of_memory(decoded_jobs):
                wait_for_outputs = self._runtime.submit(
                    Batch(
                        [decoded_job.pixels for decoded_job in decoded_jobs],
                        decoded_jobs[0].transform.padded_size,
                        needs_sampling_outputs,
                    )
                )
                self._submitted_batches.put(
                    _SubmittedBatch(decoded_jobs, wait_for_outputs, started_at, measures_offsets)
                )

    def _wait_for_batch(self) -> list[DecodedJob]:
        while True:
            batch = self._batcher.pop_batch(_IDLE_TIMEOUT_SECONDS)
            if not batch and not self._run_deferred_task():
                batch = self._batcher.pop_batch()
            if batch := [decoded_job for decoded_job in batch if not self._drop_if_cancelled(decoded_job.job)]:
                return batch

    def _run_deferred_task(self) -> bool:
        try:
            return self._runtime.run_deferred_task()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False

    def _collect_outputs(self) -> NoReturn:
        while True:
            batch, outputs = self._submitted_batches.get(), None
            with self._requeue_on_out_of_memory(batch.decoded_jobs):
                outputs = batch.wait_for_outputs()
            if outputs is not None:
                self._dispatch_outputs(batch, outputs)

    def _dispatch_outputs(self, batch: _SubmittedBatch, outputs: list[Outputs]) -> None:
        infer_seconds, offset_cells = time.perf_counter() - batch.started_at, None
        if batch.measures_offsets:
            offset_cells = self._offset_sampler.compute_mean_offset(outputs[0], batch.decoded_jobs[0].transform)
        self._inflight_batches.release()
        selections = select_detections(
            outputs,
            [decoded_job.transform for decoded_job in batch.decoded_jobs],
            [decoded_job.job.params.threshold for decoded_job in batch.decoded_jobs],
            self._default_threshold,
        )
        outcomes, slow_jobs = [], []
        for decoded_job, image_outputs, selection in zip(batch.decoded_jobs, outputs, selections, strict=True):
            decoded_job.timings.infer_seconds, params = infer_seconds, decoded_job.job.params
            if params.needs_overlay or params.needs_sampling_outputs:
                slow_jobs.append((decoded_job, image_outputs, selection))
            else:
                outcomes.append(self._postprocess_job(decoded_job, image_outputs, selection))
        self._send(BatchStats([selection.max_score for selection in selections], offset_cells), *outcomes)
        # These results take milliseconds and can be megabytes, so each is sent separately.
        for decoded_job, image_outputs, selection in slow_jobs:
            if decoded_job.job.params.needs_overlay:
                thread_pool = self._large_image_pool if decoded_job.is_large else self._thread_pool
                thread_pool.submit_call(
                    decoded_job.job, partial(self._send_result, decoded_job, image_outputs, selection)
                )
            else:
                self._send_result(decoded_job, image_outputs, selection)

    @contextmanager
    def _requeue_on_out_of_memory(self, decoded_jobs: list[DecodedJob]) -> Iterator[None]:
        """On an out-of-memory error, lower the batch limit and requeue `decoded_jobs`.

        A batch of one is retried once, because the runtime frees its caches after the error. A second error
        propagates, since only a restart can free more memory.
        """
        try:
            yield
        except Exception as error:
            first_job_id, shape = decoded_jobs[0].job.id, decoded_jobs[0].transform.padded_size
            if not is_out_of_memory(error) or first_job_id in self._out_of_memory_job_ids:
                raise
            if (batch_size := len(decoded_jobs)) == 1:
                self._out_of_memory_job_ids.add(first_job_id)
            self._batch_limit.record_out_of_memory(shape, batch_size)
            max_batch_size = self._batch_limit.get_max_size(shape)
            logger.warning("Out of memory at batch size %d; the limit is now %d", batch_size, max_batch_size)
            self._send(OutOfMemory())
            self._batcher.requeue_items(shape, decoded_jobs)
            self._inflight_batches.release()

    def _collect_decoded_jobs(self, decode_pool: DecodePool) -> None:
        for job in decode_pool.receive_jobs():
            if isinstance(job, InferenceJob):
                self._thread_pool.submit_call(job, partial(self._route_job, job))
                continue
            try:
                self._preprocessor.check_decoded_job(job)
            except RequestError as error:
                self._fail_job(job.job, error)
            else:
                self._batcher.add_item(job.transform.padded_size, job)

    def _route_job(self, job: InferenceJob) -> None:
        if self._drop_if_cancelled(job):
            return
        try:
            image = self._preprocessor.open_image(job)
        except Exception as error:
            self._fail_job(job, error)
            return
        if self._pixel_budget.is_large_image(image):
            self._send(JobDeferred(job.id))
            # The image is reopened later, because an open image can keep a copy of its encoded bytes.
            self._large_image_pool.submit_call(job, partial(self._preprocess_job, job))
        else:
            self._preprocess_job(job, image)

    def _preprocess_job(self, job: InferenceJob, image: EncodedImage | None = None) -> None:
        if self._drop_if_cancelled(job):
            return
        try:
            decoded_job = self._preprocessor.decode_image(job, image)
        except Exception as error:
            self._fail_job(job, error)
            return
        self._batcher.add_item(decoded_job.transform.padded_size, decoded_job)

    def _postprocess_job(
        self, decoded_job: DecodedJob, outputs: Outputs, selection: Selection
    ) -> JobResult | JobFailed:
        """Return the job's outcome, which the caller must send."""
        self._release_job(decoded_job.job)
        try:
            return self._postprocessor.postprocess_outputs(decoded_job, outputs, selection)
        except Exception as error:
            return _build_job_failure(decoded_job.job, error)

    def _send_result(self, decoded_job: DecodedJob, outputs: Outputs, selection: Selection) -> None:
        self._send(self._postprocess_job(decoded_job, outputs, selection))

    def _fail_job(self, job: InferenceJob, error: Exception) -> None:
        self._release_job(job)
        self._send(_build_job_failure(job, error))

    def _drop_if_cancelled(self, job: InferenceJob) -> bool:
        """Return whether `job` was cancelled, and if so send its `JobCancelled`."""
        if is_cancelled := job.id not in self._active_job_ids:
            self._release_job(job)
            self._send(JobCancelled(job.id))
        return is_cancelled

    def _release_job(self, job: InferenceJob) -> None:
        """Free the job's state and pixels. Call this before its outcome is sent, which admits another job."""
        self._active_job_ids.discard(job.id)
        self._out_of_memory_job_ids.discard(job.id)
        if self._decode_pool is not None:
            self._decode_pool.release_job(job.id)
