"""Schedules a worker's batches on its CPU cores: one batch on all cores at low load, one on each core at high load.

Splitting a batch across cores minimizes latency, but reduces throughput, as the cores synchronize at every layer.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from deformserve.export.runtime.batch import Batch, Outputs
from deformserve.models.outputs import OutputSchema


class AdaptiveCpuExecutor[Task, Result]:
    """Calls `run_multithreaded` while fewer than `core_count` tasks are pending, else `run_single_threaded`."""

    def __init__(
        self,
        core_count: int,
        run_multithreaded: Callable[[Task], Result],
        run_single_threaded: Callable[[Task], Result],
    ) -> None:
        self._core_count = core_count
        self._run_multithreaded, self._run_single_threaded = run_multithreaded, run_single_threaded
        self._thread_pool = ThreadPoolExecutor(core_count)
        self._pending_tokens: set[object] = set()
        self._multithreaded_lock = threading.Lock()

    def submit(self, task: Task, /) -> Callable[[], Result]:
        """Start `task`, and return a function that waits for its result."""
        self._pending_tokens.add(token := object())
        return self._thread_pool.submit(self._run_task, task, token).result

    def _run_task(self, task: Task, token: object) -> Result:
        try:
            with self._multithreaded_lock:
                if len(self._pending_tokens) < self._core_count:
                    return self._run_multithreaded(task)
            return self._run_single_threaded(task)
        finally:
            self._pending_tokens.remove(token)


class CpuRuntime(AdaptiveCpuExecutor[Batch, list[Outputs]]):
    """The `Runtime` of a backend that can run a batch on all of `threads`, or on one."""

    def __init__(
        self,
        output_schema: OutputSchema,
        threads: int,
        run_multithreaded: Callable[[Batch], list[Outputs]],
        run_single_threaded: Callable[[Batch], list[Outputs]],
    ) -> None:
        super().__init__(threads, run_multithreaded, run_single_threaded)
        self.output_schema, self.max_inflight_batches = output_schema, 2 * threads

    def warm_up_shape(self, padded_size: tuple[int, int], batch_size: int) -> None:
        self.submit(Batch.create_dummy(padded_size, batch_size))()

    def run_deferred_task(self) -> bool:
        return False
