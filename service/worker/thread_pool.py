"""A thread pool for the stages of jobs. `ThreadPoolExecutor` would create a future for each, which nothing reads."""

import queue
import threading
from collections.abc import Callable
from typing import NoReturn

from deformserve.service.messages import InferenceJob
from deformserve.service.observability.logs import request_id


class ThreadPool:
    """Runs calls in submission order on daemon threads. An exception goes to `threading.excepthook`."""

    def __init__(self, thread_count: int) -> None:
        self._calls: queue.SimpleQueue[tuple[InferenceJob, Callable[[], None]]] = queue.SimpleQueue()
        for _ in range(thread_count):
            threading.Thread(target=self._run_calls, daemon=True).start()

    def submit_call(self, job: InferenceJob, call: Callable[[], None]) -> None:
        """Queue `call`. The lines that it logs have the request id of `job`."""
        self._calls.put((job, call))

    def _run_calls(self) -> NoReturn:
        while True:
            job, call = self._calls.get()
            request_id.set(job.request_id)
            call()
            # An idle thread must not keep an image in memory.
            del job, call
