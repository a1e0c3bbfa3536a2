"""The thread pool of `detect_many`."""

import threading

import pytest

from deformserve.client.daemon_executor import DaemonExecutor
from tests.support.server import wait_until


def test_daemon_executor_limits_running_tasks_and_skips_a_cancelled_one():
    executor, release_event, calls = DaemonExecutor(2), threading.Event(), []
    running_futures = [executor.submit(release_event.wait) for _ in range(2)]
    wait_until(lambda: all(future.running() for future in running_futures))
    cancelled_future, failing_future = executor.submit(lambda: calls.append(1)), executor.submit(lambda: 1 / 0)
    with pytest.raises(TimeoutError):
        failing_future.result(0.05)
    assert cancelled_future.cancel()
    release_event.set()
    assert [future.result(30) for future in running_futures] == [True, True]
    assert (type(failing_future.exception(30)), calls) == (ZeroDivisionError, [])
