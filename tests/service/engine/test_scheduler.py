"""The scheduler, with fake workers."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deformserve.export.runtime.target import ExecutionTarget
from deformserve.service.engine.admission import AdmissionController
from deformserve.service.engine.scheduler import Scheduler, Upload, WorkerHandle
from deformserve.service.messages import InferenceJob, JobResult, Timings
from deformserve.service.observability.metrics import Metrics
from deformserve.service.schemas.errors import OverloadedError
from deformserve.service.schemas.params import DetectParams

CPU_TARGET = ExecutionTarget("onnx", "fp32")


class FakeWorker:
    """Records the jobs that it receives. By default, each job's result is its image."""

    def __init__(self, scheduler, max_inflight_jobs):
        self.jobs, self.scheduler = [], scheduler
        self.handle = WorkerHandle(
            lambda message: isinstance(message, InferenceJob) and self.jobs.append(message),
            max_inflight_jobs,
            CPU_TARGET,
        )
        scheduler.add_worker(self.handle)

    def complete_job(self, result=None):
        job = self.jobs.pop(0)
        self.scheduler.complete_job(self.handle, JobResult(job.id, result or job.image, Timings()))
        return job.image


def submit_images(scheduler, *images):
    return scheduler.submit([Upload(None, image) for image in images], DetectParams(0.5))


ACTION_STRATEGY = st.tuples(
    st.sampled_from(["submit", "complete", "complete", "crash", "cancel", "yield"]), st.integers(0, 5)
)


@settings(max_examples=300)
@given(st.lists(ACTION_STRATEGY, max_size=60))
def test_scheduler_returns_each_request_its_own_results_or_an_error(actions):
    async def run_scenario():
        scheduler, requests = Scheduler(metrics := Metrics()), []
        workers = [FakeWorker(scheduler, 3), FakeWorker(scheduler, 2)]
        for action, argument in actions:
            worker = workers[argument % 2]
            if action == "submit":
                images = [b"%d.%d" % (len(requests), index) for index in range(argument + 1)]
                requests.append((images, submit_images(scheduler, *images)))
            elif action == "complete" and worker.jobs:
                worker.complete_job()
            elif action == "crash":
                scheduler.remove_worker(worker.handle)
                workers[argument % 2] = FakeWorker(scheduler, worker.handle.max_inflight_jobs)
            elif action == "cancel" and requests:
                requests[argument % len(requests)][1].cancel()
            elif action == "yield":
                await asyncio.sleep(0)
            assert all(len(worker.jobs) <= worker.handle.max_inflight_jobs for worker in workers)
        while busy_workers := [worker for worker in workers if worker.jobs]:
            busy_workers[0].complete_job()
        await asyncio.sleep(0)
        succeeded = [(images, future) for images, future in requests if not (future.cancelled() or future.exception())]
        assert [future.result() for _, future in succeeded] == [images for images, _ in succeeded]
        image_count = sum(len(images) for images, _ in succeeded)
        assert metrics.registry.get_sample_value("deformserve_images_total") == image_count
        assert (scheduler.pending_image_count, scheduler.pending_request_count, scheduler.idle.is_set()) == (0, 0, True)

    asyncio.run(run_scenario())


def test_scheduler_fails_only_the_job_that_crashes_workers():
    async def run_scenario():
        scheduler = Scheduler(Metrics())
        futures = {image: submit_images(scheduler, image) for image in (b"a", b"b", b"crash", b"c", b"d")}
        worker, crash_count = FakeWorker(scheduler, 4), 0
        while worker.jobs:
            if any(job.image == b"crash" for job in worker.jobs):
                scheduler.remove_worker(worker.handle)
                worker, crash_count = FakeWorker(scheduler, 4), crash_count + 1
            else:
                worker.complete_job()
        assert (futures.pop(b"crash").exception().code, crash_count) == ("worker_crashed", 4)
        assert all(future.result() == [image] for image, future in futures.items())

    asyncio.run(run_scenario())


def test_scheduler_interleaves_requests_and_skips_cancelled_jobs():
    async def run_scenario():
        scheduler = Scheduler(Metrics())
        worker = FakeWorker(scheduler, 2)
        large_request, small_request = submit_images(scheduler, *[b"large"] * 100), submit_images(scheduler, b"small")
        assert b"small" in [worker.complete_job() for _ in range(4)]
        large_request.cancel()
        assert (worker.complete_job(), worker.complete_job(), worker.jobs) == (b"large", b"large", [])
        assert small_request.result() == [b"small"]

    asyncio.run(run_scenario())


def submit_with_reservation(scheduler, admission, images):
    (reservation := admission.create_reservation()).reserve_capacity(len(images), sum(map(len, images)))
    return reservation, scheduler.submit([Upload(None, image) for image in images], DetectParams(), reservation)


def test_scheduler_rejects_oversized_response_at_its_first_result():
    async def run_scenario():
        scheduler, admission = Scheduler(Metrics()), AdmissionController(100, 1000)
        _, first_request = submit_with_reservation(scheduler, admission, [b"a"] * 10)
        _, second_request = submit_with_reservation(scheduler, admission, [b"a"] * 10)
        worker = FakeWorker(scheduler, 1)
        worker.complete_job(bytes(60))
        assert admission.byte_count == 600 + 10
        worker.complete_job(bytes(60))
        assert isinstance(second_request.exception(), OverloadedError)
        while worker.jobs:
            worker.complete_job(bytes(60))
        assert first_request.result() == [bytes(60)] * 10

    asyncio.run(run_scenario())


def test_scheduler_accepts_result_smaller_than_its_image_when_queue_is_full():
    async def run_scenario():
        scheduler, admission = Scheduler(Metrics()), AdmissionController(100, 1000)
        worker = FakeWorker(scheduler, 1)
        _, future = submit_with_reservation(scheduler, admission, [bytes(500)] * 2)
        assert (worker.complete_job(b"a"), admission.byte_count) == (bytes(500), 501)
        worker.complete_job(b"b")
        assert (future.result(), admission.byte_count) == ([b"a", b"b"], 2)

    asyncio.run(run_scenario())


def test_scheduler_counts_cancelled_image_bytes_while_in_flight():
    async def run_scenario():
        scheduler, admission = Scheduler(Metrics()), AdmissionController(100, 1000)
        worker = FakeWorker(scheduler, 2)
        reservation, future = submit_with_reservation(scheduler, admission, [bytes(100)] * 5)
        with reservation:
            future.cancel()
        await asyncio.sleep(0)
        assert admission.byte_count == 200
        worker.complete_job()
        assert admission.byte_count == 100
        scheduler.remove_worker(worker.handle)
        assert admission.byte_count == 0

    asyncio.run(run_scenario())


@pytest.mark.parametrize(("seconds_per_image", "accepted_count"), [(0.001, 500), (10.0, 101), (100.0, 64)])
def test_scheduler_sheds_only_excess_requests_after_first_throughput_estimate(seconds_per_image, accepted_count):
    async def run_scenario():
        scheduler, uploads = Scheduler(Metrics()), [Upload(None, b"a")]
        FakeWorker(scheduler, 4)
        futures = [
            scheduler.submit(uploads, DetectParams(), None, None if index < 64 else 1009) for index in range(500)
        ]
        await asyncio.sleep(0.3)
        assert not any(future.done() for future in futures)
        scheduler.throughput.seconds_per_image = seconds_per_image
        await asyncio.sleep(0.3)
        assert not any(future.done() for future in futures[:accepted_count])
        assert all(isinstance(future.exception(), OverloadedError) for future in futures[accepted_count:])

    asyncio.run(run_scenario())
