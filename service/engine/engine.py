"""The inference engine: admission, timeouts, cancellation and reloads, independent of any transport."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from msgspec.structs import replace

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.target import ExecutionTarget, format_device_name
from deformserve.models.errors import DeformserveError
from deformserve.service.engine.admission import AdmissionController, Reservation
from deformserve.service.engine.placement import Placement
from deformserve.service.engine.queue_time import check_queue_time
from deformserve.service.engine.scheduler import Upload
from deformserve.service.engine.worker_group import WorkerGroup
from deformserve.service.observability.gpu_metrics import GpuCollector
from deformserve.service.observability.metrics import Metrics, WorkerCollector
from deformserve.service.schemas.errors import (
    ClientDisconnectedError,
    InferenceTimeoutError,
    ModelNotFoundError,
    RequestError,
)
from deformserve.service.schemas.model_info import Model, describe_model
from deformserve.service.schemas.params import DetectParams
from deformserve.service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)

DEFAULT_MODEL_NAME = "default"
"""An alias of the served model, so that clients need no change when the model does."""

_DIRECTORY_PATTERN = re.compile(r"(?<![\w/])/(?:[^\s/]+/)+")


class InferenceResult(NamedTuple):
    model_name: str
    digest: str
    params: DetectParams
    bodies: list[bytes]
    """For each image, in order: a `Result` as JSON, or its overlay if `params.response_image_format` is set."""


async def _wait_for_result(
    result_future: asyncio.Future[list[bytes]], timeout: float, disconnected: asyncio.Future[None] | None
) -> list[bytes]:
    """Await `result_future`. A timeout or a disconnection fails it, upon which the scheduler cancels its jobs."""

    def abort_request(error: RequestError) -> None:
        if not result_future.done():
            result_future.set_exception(error)

    def handle_timeout() -> None:
        abort_request(InferenceTimeoutError("timed_out", f"inference timed out: request_timeout is {timeout:g} s"))

    def handle_disconnect(_: object) -> None:
        abort_request(ClientDisconnectedError("client_left", "client disconnected"))

    if disconnected is not None:
        disconnected.add_done_callback(handle_disconnect)
    timer = asyncio.get_running_loop().call_later(timeout, handle_timeout)
    try:
        return await result_future
    finally:
        timer.cancel()
        if disconnected is not None:
            disconnected.remove_done_callback(handle_disconnect)


class ModelEngine:
    """Runs requests on the active worker group, which a reload replaces. Create one with `open_engine`."""

    def __init__(self, group: WorkerGroup, settings: Settings, metrics: Metrics) -> None:
        self.metrics, self.started = metrics, group.started
        self.is_stopping = False
        self._settings = settings
        self._admission = AdmissionController(settings.queue_images, settings.queue_mb * MEGABYTE)
        self._active_group = group
        self._groups = [group]
        """During a reload, also the group that is starting or draining."""
        self._reload_requested = asyncio.Event()
        metrics.queue_depth.set_function(lambda: sum(group.scheduler.pending_image_count for group in self._groups))
        metrics.queue_bytes.set_function(lambda: self._admission.byte_count)
        metrics.workers_live.set_function(lambda: len(self._active_group.scheduler.workers))
        metrics.ready.set_function(lambda: self.not_ready_reason is None)
        metrics.registry.register(WorkerCollector(self._count_ready_workers))

    @property
    def manifest(self) -> Manifest:
        """That of the served model. A reload can change it at any await."""
        return self._active_group.manifest

    @property
    def not_ready_reason(self) -> str | None:
        """None if the engine is ready. Directories are removed, because unauthenticated callers can read it."""
        if self.is_stopping:
            return "the service is stopping"
        group = self._active_group
        return (
            None
            if group.scheduler.workers and self.started.done()
            else _DIRECTORY_PATTERN.sub("", group.not_ready_reason)
        )

    def get_model_info(self) -> Model:
        """Return the description of the served model and its ready workers."""
        return describe_model(self.manifest, [worker.target for worker in self._active_group.scheduler.workers])

    def check_model_name(self, model_name: str) -> None:
        """Raise `ModelNotFoundError` unless `model_name` is the served model's or `DEFAULT_MODEL_NAME`."""
        if model_name != DEFAULT_MODEL_NAME and model_name != (served_name := self.manifest.spec.name):
            raise ModelNotFoundError("not_found", f"unknown model `{model_name}`: this server has `{served_name}`")

    def create_reservation(self) -> Reservation:
        """Return an empty reservation, in which a transport counts a request's bytes as they arrive.

        Raises:
            OverloadedError: if the queue time is over its limit, so that the body need not be read.
        """
        check_queue_time(self._active_group.scheduler, self._settings)
        return self._admission.create_reservation()

    async def infer(
        self,
        model_name: str,
        images: Sequence[Upload],
        params: DetectParams,
        *,
        reservation: Reservation | None = None,
        disconnected: asyncio.Future[None] | None = None,
    ) -> InferenceResult:
        """Run the model on `images`. Cancelling the call cancels the jobs that have not run.

        Args:
            images: at least one encoded image. An image stops counting against `queue_mb` when its result arrives,
                so the caller should keep no reference to them.
            reservation: from `create_reservation`, and already counting the bytes of `images`. On return it counts
                the results, and the caller releases it. By default, one is created for the duration of the call.
            disconnected: completes when the caller no longer needs the result, which aborts the request.

        Raises:
            RequestError: if the request is rejected, times out or is aborted, or if one of its images fails.
        """
        self.check_model_name(model_name)
        if not images:
            raise ValueError("images is empty")
        # A reload may replace the active group while the request waits.
        group = self._active_group
        # Checked again after `create_reservation`, because all requests of a burst pass that check at once.
        queue_timeout = check_queue_time(group.scheduler, self._settings)
        if params.images != len(images):
            params = replace(params, images=len(images))
        owns_reservation = reservation is None
        reservation = reservation or self._admission.create_reservation()
        try:
            reservation.reserve_capacity(
                len(images), sum(len(image.data) for image in images) if owns_reservation else 0
            )
            result_future = group.scheduler.submit(images, params, reservation, queue_timeout)
            del images
            bodies = await _wait_for_result(result_future, self._settings.request_timeout, disconnected)
        finally:
            if owns_reservation:
                reservation.release()
        return InferenceResult(group.manifest.spec.name, group.manifest.digest, params, bodies)

    def request_reload(self) -> None:
        """Schedule a reload of the bundle. Any number of calls during a reload cause one more, after it."""
        self._reload_requested.set()

    def _count_ready_workers(self) -> Counter[tuple[str, str, ExecutionTarget]]:
        return Counter(
            (group.manifest.spec.name, group.manifest.digest, worker.target)
            for group in self._groups
            for worker in group.scheduler.workers
        )

    async def _run_reload_loop(self, start_group: Callable[[], Awaitable[WorkerGroup]]) -> NoReturn:
        await asyncio.wait([self.started])
        while True:
            await self._reload_requested.wait()
            self._reload_requested.clear()
            logger.info("Reloading the bundle")
            try:
                self._groups.append(new_group := await start_group())
                await new_group.started
            except Exception as error:  # No error in a new bundle may stop the active model.
                self.metrics.observe_reload(succeeded=False)
                is_expected = isinstance(error, DeformserveError)
                logger.error("The reload failed; still serving the old model: %s", error, exc_info=not is_expected)
            else:
                old_group, self._active_group = self._active_group, new_group
                self.metrics.observe_reload(succeeded=True)
                logger.info("Reloaded: serving %s, digest %s", self.manifest.spec.name, self.manifest.digest)
                await old_group.scheduler.idle.wait()
            for inactive_group in [group for group in self._groups if group is not self._active_group]:
                await inactive_group.stop()
                self._groups.remove(inactive_group)


@asynccontextmanager
async def open_engine(
    bundle_directory: Path, placements: Sequence[Placement], settings: Settings
) -> AsyncIterator[ModelEngine]:
    """Verify the bundle, spawn one worker for each of `placements`, and stop the workers on exit.

    Await `engine.started` to wait until they are ready. It raises if one cannot start.
    """
    metrics = Metrics()
    metrics.workers_desired.set(len(placements))
    gpu_uuids = {
        format_device_name(placement.gpu): placement.gpu_uuid for placement in placements if placement.gpu_uuid
    }
    if gpu_uuids:
        metrics.registry.register(GpuCollector(gpu_uuids))
    start_group = partial(WorkerGroup.start, bundle_directory, placements, settings, metrics)
    engine = ModelEngine(await start_group(), settings, metrics)
    reload_task = asyncio.create_task(engine._run_reload_loop(start_group))
    try:
        yield engine
    finally:
        reload_task.cancel()
        await asyncio.wait([reload_task])
        for group in engine._groups:
            await group.stop()
