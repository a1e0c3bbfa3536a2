"""A thread pool that never delays the process's exit.

After Ctrl-C, the threads of a `ThreadPoolExecutor` would finish their requests first. `multiprocessing`'s `ThreadPool`
does not wait, but it starts a second interpreter as its resource tracker.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class DaemonExecutor:
    """Runs each task on its own daemon thread, with at most `max_running` tasks running at once."""

    def __init__(self, max_running: int) -> None:
        if max_running < 1:
            raise ValueError(f"concurrency is {max_running}; expected at least 1")
        self._semaphore = threading.Semaphore(max_running)

    def submit[Value](self, task: Callable[[], Value]) -> Future[Value]:
        """Return the future result of `task`, which can be cancelled until it starts."""
        future: Future[Value] = Future()

        def run_task() -> None:
            with self._semaphore:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(task())
                    except BaseException as error:
                        future.set_exception(error)

        threading.Thread(target=run_task, daemon=True).start()
        return future
