import threading
import time

from deformserve.service.worker.semaphore import WeightedSemaphore
from tests.support.server import create_thread_pool


def test_weighted_semaphore_bounds_total_weight():
    semaphore, lock = WeightedSemaphore(10), threading.Lock()
    active_weights, observed_totals = [], []

    def hold_semaphore(weight):
        with semaphore.acquire(weight):
            with lock:
                active_weights.append(weight)
                observed_totals.append(sum(active_weights))
            time.sleep(0.002)
            with lock:
                active_weights.remove(weight)

    with create_thread_pool() as executor:
        list(executor.map(hold_semaphore, [1 + index % 8 for index in range(100)]))
    assert 8 <= max(observed_totals) <= 10
