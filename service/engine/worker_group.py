"""Supervises one worker for each placement. All of them run the same verified snapshot of a bundle."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from deformserve.export.bundle import Bundle, open_verified_snapshot, read_manifest
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError, format_device_name
from deformserve.service.engine.placement import Placement
from deformserve.service.engine.process import WorkerProcess, spawn_worker
from deformserve.service.engine.scheduler import Scheduler, WorkerHandle
from deformserve.service.engine.watchdog import Watchdog
from deformserve.service.messages import (
    BatchStats,
    JobCancelled,
    JobDeferred,
    JobFailed,
    JobResult,
    OutOfMemory,
    StartFailed,
    WorkerConfig,
    WorkerReady,
)
from deformserve.service.observability.metrics import Metrics
from deformserve.service.settings import Settings

logger = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30


class WorkerGroup:
    """The workers of one loaded bundle. Each group has its own scheduler, so one model processes a whole request."""

    def __init__(self, bundle: Bundle, file_descriptors: Sequence[int], settings: Settings, metrics: Metrics) -> None:
        self._bundle, self._file_descriptors = bundle, file_descriptors
        self._settings, self._metrics = settings, metrics
        self.manifest = bundle.manifest
        self.scheduler = Scheduler(metrics)
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Completes once every worker has been ready, or fails with `UnavailableError` if one cannot start."""
        self.not_ready_reason = "the workers are starting"
        """The most recent reason for which a worker was not ready."""
        self._supervisor_tasks: list[asyncio.Task[None]] = []
        self._exit_stack, self._started_worker_count = ExitStack(), 0

    @classmethod
    async def start(
        cls, bundle_directory: Path, placements: Sequence[Placement], settings: Settings, metrics: Metrics
    ) -> Self:
        """Verify the bundle and spawn the workers. Await the group's `started` to wait until they are ready."""
        manifest = read_manifest(bundle_directory)
        targets_by_worker = [
            list_candidate_targets(manifest.artifacts, placement.gpu, settings.runtime, settings.precision)
            for placement in placements
        ]
        all_targets = [target for targets in targets_by_worker for target in targets]
        with ExitStack() as exit_stack:
            snapshot = open_verified_snapshot(bundle_directory, manifest, all_targets)
            group = cls(*await asyncio.to_thread(exit_stack.enter_context, snapshot), settings, metrics)
            group._exit_stack = exit_stack.pop_all()
        group._supervisor_tasks = [
            asyncio.create_task(group._supervise_worker(placement, targets))
            for placement, targets in zip(placements, targets_by_worker, strict=True)
        ]
        return group

    async def stop(self) -> None:
        """Kill the workers and close the snapshot."""
        with self._exit_stack:
            for task in self._supervisor_tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(self._supervisor_tasks)

    async def _supervise_worker(self, placement: Placement, targets: list[ExecutionTarget]) -> None:
        """Run a worker on `placement` and restart it until cancelled. Return only if its first start fails."""
        backoff_seconds, is_first_start = 0.0, True
        while True:
            try:
                async with spawn_worker(self._file_descriptors) as process:
                    target = await self._initialize_worker(process, placement, targets)
                    # A replacement must give the same results, so it may not fall back to another target.
                    targets, backoff_seconds = [target], 0.0
                    if is_first_start:
                        is_first_start = False
                        self._started_worker_count += 1
                        if self._started_worker_count == len(self._supervisor_tasks) and not self.started.done():
                            self.started.set_result(None)
                    await self._run_worker(process, WorkerHandle(process.send, placement.max_inflight_jobs, target))
                    self._metrics.worker_restarts_total.inc()
                    self.not_ready_reason = "a worker exited and is restarting"
                logger.warning("Worker %d %s; restarting it", process.pid, process.exit_description)
            # Catch every exception, so that a failed worker start is always reported or retried.
            except Exception as error:
                self.not_ready_reason = f"a worker cannot start on {format_device_name(placement.gpu)}: {error}"
                if not isinstance(error, UnavailableError | OSError):
                    logger.exception("Unexpected error in the worker supervisor")
                if is_first_start:
                    if not self.started.done():
                        self.started.set_exception(UnavailableError(self.not_ready_reason))
                    return
                backoff_seconds = min(max(1.0, 2 * backoff_seconds), _MAX_BACKOFF_SECONDS)
                logger.error("Retrying in %g s: %s", backoff_seconds, self.not_ready_reason)
                await asyncio.sleep(backoff_seconds)

    async def _initialize_worker(
        self, process: WorkerProcess, placement: Placement, targets: list[ExecutionTarget]
    ) -> ExecutionTarget:
        """Send the worker its configuration, and return the target that it loaded, or raise `UnavailableError`."""
        settings = self._settings
        config = WorkerConfig(
            bundle=self._bundle,
            targets=targets,
            thread_count=placement.thread_count,
            decode_process_count=placement.decode_process_count,
            max_batch_size=placement.max_batch_size,
            max_inflight_jobs=placement.max_inflight_jobs,
            max_pixels=settings.max_pixels,
            log_level=settings.log_level,
            log_format=settings.log_format or "text",
        )
        process.send(config)
        try:
            async with asyncio.timeout(settings.start_timeout):
                reply = next(iter(await process.receive()), None)
        except TimeoutError:
            raise UnavailableError(f"it was not ready within start_timeout ({settings.start_timeout:g} s)") from None
        if not isinstance(reply, WorkerReady):
            raise UnavailableError(reply.reason if isinstance(reply, StartFailed) else "it exited while loading")
        logger.info("Worker %d runs %s, with %d threads", process.pid, reply.target, config.thread_count)
        return reply.target

    async def _run_worker(self, process: WorkerProcess, worker: WorkerHandle) -> None:
        """Add `worker` to the scheduler, and handle its messages until it exits or hangs."""
        watchdog = Watchdog(worker, self._settings)

        async def abort_on_hang() -> None:
            logger.error("Worker %d %s", process.pid, await watchdog.wait_for_hang())
            process.abort_connection()

        watchdog_task = asyncio.create_task(abort_on_hang())
        self.scheduler.add_worker(worker)
        try:
            while messages := await process.receive():
                watchdog.missed_ping_count = 0
                for message in messages:
                    match message:
                        case JobResult() | JobFailed() | JobCancelled():
                            self.scheduler.complete_job(worker, message)
                        case BatchStats():
                            self._metrics.observe_batch(message)
                        case JobDeferred():
                            self.scheduler.defer_job(worker, message.id)
                        case OutOfMemory():
                            self._metrics.out_of_memory_total.inc()
        finally:
            watchdog_task.cancel()
            self.scheduler.remove_worker(worker)
