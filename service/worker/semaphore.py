"""A semaphore whose holders acquire different amounts."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WeightedSemaphore:
    """Limits the sum of the weights that threads have acquired to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._available = capacity
        self._released = threading.Condition()

    @contextmanager
    def acquire(self, weight: int) -> Iterator[None]:
        """Wait until `weight`, which must not exceed the capacity, is available. Release it when the context exits."""
        with self._released:
            self._released.wait_for(lambda: weight <= self._available)
            self._available -= weight
        try:
            yield
        finally:
            with self._released:
                self._available += weight
                self._released.notify_all()
