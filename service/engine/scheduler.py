"""Assigns queued jobs to workers and completes their requests. It performs no I/O."""

import asyncio
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from deformserve.export.runtime.target import ExecutionTarget
from deformserve.service.engine.admission import Reservation
from deformserve.service.engine.throughput import ThroughputEstimator
from deformserve.service.messages import CancelJob, InferenceJob, JobCancelled, JobFailed, JobResult, ToWorker
from deformserve.service.observability.logs import request_id
from deformserve.service.observability.metrics import Metrics
from deformserve.service.schemas.errors import (
    ERROR_CLASS_BY_STATUS,
    InferenceError,
    OverloadedError,
    PayloadTooLargeError,
    RequestError,
)
from deformserve.service.schemas.params import DetectParams
from deformserve.service.settings import MEGABYTE

# After this many worker crashes with a job in flight, the job runs in isolation, to determine whether it causes them.
_CRASHES_BEFORE_ISOLATION = 2
_CRASHES_BEFORE_FAILURE = 4
_SHEDDING_INTERVAL_SECONDS = 0.25


class Upload(NamedTuple):
    """An encoded image, and its file name if the client sent one."""

    name: str | None
    data: bytes


@dataclass(eq=False)
class _Request:
    result_future: asyncio.Future[list[bytes]]
    result_bodies: list[bytes]
    pending_image_count: int
    reservation: Reservation | None
    queue_timeout: float | None
    """None once one of the request's jobs has been sent to a worker."""
    pending_image_bytes: int
    result_bytes: int = 0
    accepted_at: float = field(default_factory=time.perf_counter)
    queued_tasks: deque["_Task"] = field(default_factory=deque)
    worker_by_job_id: dict[int, "WorkerHandle"] = field(default_factory=dict)

    def store_result(self, task: "_Task", body: bytes) -> None:
        """Store `body`, and reserve its bytes instead of the image's. Raise `RequestError` if they do not fit."""
        self.pending_image_bytes -= len(task.job.image)
        self.result_bytes += len(body)
        if self.reservation is not None:
            if self.result_bytes > (max_bytes := self.reservation.admission.max_bytes):
                raise PayloadTooLargeError(
                    "answer_too_large",
                    f"response is at least {self.result_bytes / MEGABYTE:.1f} MB; queue_mb is {max_bytes // MEGABYTE}:"
                    " send fewer images",
                )
            # Reserving for the whole response rejects a request at its first result, and not near its last.
            image_count = len(self.result_bodies)
            projected_bytes = self.result_bytes * image_count // (image_count - self.pending_image_count + 1)
            self.reservation.resize(min(max(self.pending_image_bytes + self.result_bytes, projected_bytes), max_bytes))
        self.result_bodies[task.index] = body
        self.pending_image_count -= 1


@dataclass(eq=False)
class _Task:
    """The scheduler's state for one job, which is image `index` of `request`."""

    request: _Request
    index: int
    job: InferenceJob
    crash_count: int = 0
    reservation: Reservation | None = None
    """Accounts for the image while it is still in flight after its request has ended."""

    def release_reservation(self) -> None:
        if self.reservation is not None:
            self.reservation.release()


@dataclass(eq=False)
class WorkerHandle:
    """The scheduler's state for one ready worker."""

    send: Callable[[ToWorker], None]
    max_inflight_jobs: int
    target: ExecutionTarget
    inflight_tasks: dict[int, _Task] = field(default_factory=dict)
    """By job id."""
    deferred_job_ids: set[int] = field(default_factory=set)
    """The large images in flight. They do not count against `max_inflight_jobs`, or they would block all other jobs."""
    has_isolated_job: bool = False
    last_progress_at: float = 0.0
    """The `time.monotonic` at which the worker last completed a job, or received one while idle."""


def add_image_context(error: RequestError, index: int, name: str | None, image_count: int) -> RequestError:
    """Return a copy of `error` that identifies the image at `index` in a request of `image_count` images."""
    image_label = f"image {index}" + (f" ({name})" if name else "")
    message = f"{image_label}: {error.message}" if image_count > 1 or name else error.message
    return type(error)(error.code, message, index=index, name=name)


class Scheduler:
    """Schedules requests round-robin, one image at a time, so that a large request cannot starve small ones."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._job_ids = metrics, itertools.count()
        self.workers: list[WorkerHandle] = []
        """The ready workers."""
        self.pending_request_count = 0
        """The number of pending requests."""
        self.pending_image_count = 0
        """The number of images in pending requests that have no result yet."""
        self.throughput = ThroughputEstimator()
        self.idle = asyncio.Event()
        """Set while no request is pending."""
        self.idle.set()
        self._round_robin_queue: OrderedDict[_Request, None] = OrderedDict()
        self._quarantine_queue: deque[_Task] = deque()
        self._shedding_timer: asyncio.TimerHandle | None = None

    def submit(
        self,
        uploads: Sequence[Upload],
        params: DetectParams,
        reservation: Reservation | None = None,
        queue_timeout: float | None = None,
    ) -> asyncio.Future[list[bytes]]:
        """Queue one job for each image in `uploads`.

        Args:
            uploads: The request's images.
            params: The parameters for all of the images.
            reservation: Is resized as results replace images.
            queue_timeout: Seconds. The request fails with `OverloadedError` once its first result is expected to
                take longer.

        Returns:
            A future of each image's serialized result, in order. Once it is done, also by cancellation or an
            exception, the remaining jobs are cancelled.
        """
        result_future = asyncio.get_running_loop().create_future()
        image_bytes = sum(len(data) for _, data in uploads)
        request = _Request(result_future, [b""] * len(uploads), len(uploads), reservation, queue_timeout, image_bytes)
        request.queued_tasks.extend(
            _Task(request, index, InferenceJob(next(self._job_ids), name, params, data, request_id.get()))
            for index, (name, data) in enumerate(uploads)
        )
        result_future.add_done_callback(lambda _: self._remove_request(request))
        if not self.pending_request_count:
            self.idle.clear()
            self.throughput.restart_interval(time.monotonic())
        self.pending_request_count += 1
        self.pending_image_count += len(uploads)
        self._round_robin_queue[request] = None
        self._dispatch_jobs()
        self._schedule_shedding(request)
        return result_future

    def add_worker(self, worker: WorkerHandle) -> None:
        """Start assigning jobs to `worker`."""
        self.workers.append(worker)
        self._dispatch_jobs()

    def remove_worker(self, worker: WorkerHandle) -> None:
        """Remove a worker that crashed or hung, and requeue its in-flight jobs at the front of the queue."""
        self.workers.remove(worker)
        for task in reversed(worker.inflight_tasks.values()):
            request = task.request
            del request.worker_by_job_id[task.job.id]
            task.release_reservation()
            task.crash_count += 1
            if request.result_future.done():
                continue
            if task.crash_count >= _CRASHES_BEFORE_FAILURE:
                message = f"{task.crash_count} workers crashed or hung while processing this image"
                self._fail_request(task, InferenceError("worker_crashed", message))
            elif task.crash_count >= _CRASHES_BEFORE_ISOLATION:
                self._quarantine_queue.appendleft(task)
            else:
                self._round_robin_queue[request] = None
                self._round_robin_queue.move_to_end(request, last=False)
                request.queued_tasks.appendleft(task)
        self._dispatch_jobs()

    def defer_job(self, worker: WorkerHandle, job_id: int) -> None:
        """Stop counting a job against `worker.max_inflight_jobs`."""
        worker.deferred_job_ids.add(job_id)
        self._dispatch_jobs()

    def complete_job(self, worker: WorkerHandle, outcome: JobResult | JobFailed | JobCancelled) -> None:
        """Record a job's outcome, and complete its request if the job failed or was the last one."""
        task = worker.inflight_tasks.pop(outcome.id)
        worker.deferred_job_ids.discard(outcome.id)
        task.release_reservation()
        worker.has_isolated_job, worker.last_progress_at = False, time.monotonic()
        request = task.request
        del request.worker_by_job_id[outcome.id]
        if isinstance(outcome, JobResult):
            self.throughput.record_completion(worker.last_progress_at)
        if not request.result_future.done():
            if isinstance(outcome, JobFailed):
                self._fail_request(task, ERROR_CLASS_BY_STATUS[outcome.status](outcome.code, outcome.message))
            elif isinstance(outcome, JobResult):
                self._metrics.observe_stages(outcome.timings, time.perf_counter() - request.accepted_at)
                self._complete_task(task, outcome.body)
        self._dispatch_jobs()

    def _complete_task(self, task: _Task, body: bytes) -> None:
        request = task.request
        try:
            request.store_result(task, body)
        except RequestError as error:
            request.result_future.set_exception(error.with_traceback(None))
            return
        self.pending_image_count -= 1
        if not request.pending_image_count:
            self._metrics.images_total.inc(len(request.result_bodies))
            request.result_future.set_result(request.result_bodies)

    def _schedule_shedding(self, request: _Request) -> None:
        if request.queue_timeout is not None and self._shedding_timer is None:
            self._shedding_timer = asyncio.get_running_loop().call_later(_SHEDDING_INTERVAL_SECONDS, self._shed_load)

    def _shed_load(self) -> None:
        """Reject the requests that, by the current throughput estimate, would exceed their `queue_timeout`."""
        self._shedding_timer, now = None, time.perf_counter()
        requests_ahead = self.pending_request_count - len(self._round_robin_queue)
        for request in self._round_robin_queue:
            expected_seconds = now - request.accepted_at + requests_ahead * self.throughput.seconds_per_image
            if request.queue_timeout is None or expected_seconds <= request.queue_timeout:
                requests_ahead += 1
                self._schedule_shedding(request)
            elif not request.result_future.done():
                message = (
                    f"estimated queue time is {expected_seconds:.1f} s; the limit, derived from queue_seconds and"
                    f" request_timeout, is {request.queue_timeout:g} s"
                )
                request.result_future.set_exception(OverloadedError("overloaded", message))

    def _fail_request(self, task: _Task, error: RequestError) -> None:
        request = task.request
        request.result_future.set_exception(
            add_image_context(error, task.index, task.job.name, len(request.result_bodies))
        )

    def _remove_request(self, request: _Request) -> None:
        """Remove a request whose future is done, and cancel its remaining jobs."""
        self.pending_image_count -= request.pending_image_count
        self.pending_request_count -= 1
        if not self.pending_request_count:
            self.idle.set()
        # Free the images now: with no ready worker, `_dispatch_jobs` would never reach them.
        request.queued_tasks.clear()
        self._round_robin_queue.pop(request, None)
        # An in-flight task refers to the request, and must not keep its results in memory.
        request.result_bodies = []
        for job_id, worker in request.worker_by_job_id.items():
            worker.send(CancelJob(job_id))
            if request.reservation is not None:
                task = worker.inflight_tasks[job_id]
                task.reservation = request.reservation.admission.create_reservation()
                task.reservation.set_usage(0, len(task.job.image))

    def _dispatch_jobs(self) -> None:
        workers = [worker for worker in self.workers if not worker.has_isolated_job]
        while self._quarantine_queue and workers:
            if self._quarantine_queue[0].request.result_future.done():
                self._quarantine_queue.popleft()
                continue
            # The least loaded worker gets no other job until it has drained and run the quarantined one.
            workers.remove(worker := min(workers, key=lambda worker: len(worker.inflight_tasks)))
            if worker.inflight_tasks:
                break
            worker.has_isolated_job = True
            self._assign_task(self._quarantine_queue.popleft(), worker)
        while self._round_robin_queue and workers:
            worker = min(workers, key=lambda worker: len(worker.inflight_tasks) / worker.max_inflight_jobs)
            if len(worker.inflight_tasks) - len(worker.deferred_job_ids) >= worker.max_inflight_jobs:
                workers.remove(worker)
                continue
            request, _ = self._round_robin_queue.popitem(last=False)
            if not request.result_future.done():
                self._assign_task(request.queued_tasks.popleft(), worker)
                if request.queued_tasks:
                    self._round_robin_queue[request] = None

    def _assign_task(self, task: _Task, worker: WorkerHandle) -> None:
        if not worker.inflight_tasks:
            worker.last_progress_at = time.monotonic()
        worker.inflight_tasks[task.job.id] = task
        task.request.worker_by_job_id[task.job.id] = worker
        task.request.queue_timeout = None
        worker.send(task.job)
