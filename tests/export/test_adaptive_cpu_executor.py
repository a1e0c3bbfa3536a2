"""The choice between one multithreaded run and concurrent single-threaded runs."""

import threading

from deformserve.export.runtime.cpu_executor import AdaptiveCpuExecutor
from tests.support.server import wait_until


def test_cpu_executor_runs_one_image_multithreaded_and_a_backlog_single_threaded():
    backlog_submitted, concurrency_barrier = threading.Event(), threading.Barrier(3, timeout=30)
    executor = AdaptiveCpuExecutor(
        3, lambda _: backlog_submitted.wait(30) and "multi", lambda _: concurrency_barrier.wait() >= 0 and "single"
    )
    first_run = executor.submit(None)
    wait_until(executor._multithreaded_lock.locked)
    backlog = [executor.submit(None) for _ in range(3)]
    backlog_submitted.set()
    assert [wait_for_result() for wait_for_result in (first_run, *backlog)] == ["multi", "single", "single", "single"]
    assert executor.submit(None)() == "multi"
