"""Warmup on a device with limited memory."""

import pytest
import torch

from deformserve.service.worker.batcher import BatchLimit
from deformserve.service.worker.warmup import warm_up_runtime


class MemoryLimitedRuntime:
    """Like the CUDA runtime, it discards all warmed-up batches when it runs out of memory."""

    def __init__(self, max_pixels):
        self.max_pixels, self.warmed_up_batches = max_pixels, set()

    def warm_up_shape(self, shape, batch_size):
        if batch_size * shape[0] * shape[1] > self.max_pixels:
            self.warmed_up_batches.clear()
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.warmed_up_batches.add((shape, batch_size))


def test_warm_up_runtime_lowers_batch_limit_to_fit_memory():
    large_shape, small_shape = (10, 10), (10, 5)
    runtime, batch_limit = MemoryLimitedRuntime(450), BatchLimit(16)
    warm_up_runtime(runtime, [small_shape, large_shape], batch_limit)
    assert (batch_limit.get_max_size(large_shape), batch_limit.get_max_size(small_shape)) == (4, 8)
    expected = {(large_shape, size) for size in (1, 2, 4)} | {(small_shape, size) for size in (1, 2, 4, 8)}
    assert runtime.warmed_up_batches == expected
    with pytest.raises(torch.OutOfMemoryError):
        warm_up_runtime(MemoryLimitedRuntime(99), [small_shape, large_shape], BatchLimit(16))
