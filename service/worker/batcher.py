"""Forms batches from the items that arrived while the model was busy, up to the size that fits in device memory."""

import math
import threading
import time
from collections.abc import Callable, Sequence

from deformserve.export.runtime.batch import round_up_batch_size

Shape = tuple[int, int]
"""The padded size of an input image, in pixels."""

# A memory shortage may be temporary: it can be caused by a reload, or by another process on the device.
_DOUBLING_INTERVAL_SECONDS = 300


class BatchLimit:
    """The maximum batch size for each shape.

    Memory use is proportional to a batch's pixel count, so one out-of-memory error sets a limit for all shapes.
    That limit then doubles every `_DOUBLING_INTERVAL_SECONDS`.
    """

    def __init__(self, max_batch_size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_batch_size, self._clock = max_batch_size, clock
        self._max_batch_pixels, self._lowered_at = math.inf, clock()

    def get_max_size(self, shape: Shape) -> int:
        """Return the current maximum number of images in a batch of `shape`, which is at least 1."""
        doubling_count = min(32, (self._clock() - self._lowered_at) // _DOUBLING_INTERVAL_SECONDS)
        image_capacity = self._max_batch_pixels * 2**doubling_count / math.prod(shape)
        if image_capacity >= round_up_batch_size(self._max_batch_size):
            return self._max_batch_size
        # GPU runtimes pad a batch to a power of two, so any other size would save no memory.
        return 1 << max(0, int(image_capacity).bit_length() - 1)

    def record_out_of_memory(self, shape: Shape, batch_size: int) -> None:
        """Lower the limit after `batch_size` images of `shape` did not fit in memory."""
        max_size = min(round_up_batch_size(batch_size) // 2, round_up_batch_size(self.get_max_size(shape)))
        self._max_batch_pixels, self._lowered_at = max(1, max_size) * math.prod(shape), self._clock()


class Batcher[Item]:
    """A thread-safe queue that batches items of the same shape. It never delays an item to fill a batch."""

    def __init__(self, get_max_batch_size: Callable[[Shape], int]) -> None:
        self._get_max_batch_size = get_max_batch_size
        self._queue: list[tuple[Shape, Item]] = []
        self._not_empty = threading.Condition()

    def add_item(self, shape: Shape, item: Item) -> None:
        """Append `item` to the queue."""
        with self._not_empty:
            self._queue.append((shape, item))
            self._not_empty.notify()

    def requeue_items(self, shape: Shape, items: Sequence[Item]) -> None:
        """Insert `items` at the front of the queue."""
        with self._not_empty:
            self._queue[:0] = [(shape, item) for item in items]
            self._not_empty.notify()

    def pop_batch(self, timeout: float | None = None) -> list[Item]:
        """Remove and return a batch with the oldest item's shape, or an empty list after `timeout` seconds."""
        with self._not_empty:
            if not self._not_empty.wait_for(lambda: self._queue, timeout):
                return []
            batch_shape, _ = self._queue[0]
            max_batch_size = self._get_max_batch_size(batch_shape)
            batch: list[Item] = []
            remaining_entries = []
            for shape, item in self._queue:
                if shape == batch_shape and len(batch) < max_batch_size:
                    batch.append(item)
                else:
                    remaining_entries.append((shape, item))
            self._queue = remaining_entries
            return batch
