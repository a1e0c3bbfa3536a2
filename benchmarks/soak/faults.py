"""Fault injection through signals and the bundle's symbolic link."""

import random
import signal
import time
from collections import Counter

from benchmarks.soak.accounting import measure_resource_usage
from tests.support.server import wait_until

WORKER_COUNT = 2


class FaultInjector:
    """Injects one fault at a time, and samples resource usage before each.

    Args:
        bundle_link: the symbolic link that `service` loads its bundle from.
        valid_bundles: successive reloads cycle through these, starting at the second.
        corrupt_bundle: a bundle whose reload must fail.
    """

    def __init__(self, service, bundle_link, valid_bundles, corrupt_bundle, seed):
        self._service, self._bundle_link = service, bundle_link
        self._valid_bundles, self._corrupt_bundle = valid_bundles, corrupt_bundle
        self._random = random.Random(seed)
        self.fault_counts, self.usage_samples = Counter(), []

    def inject_faults(self, seconds, mean_interval, send_burst):
        """Inject faults in shuffled rounds for `seconds`, and wait for the service to recover from each.

        Args:
            mean_interval: seconds between a recovery and the next fault.
            send_burst: calls its argument, which reloads the bundle, and then sends a burst of requests.
        """
        deadline = time.monotonic() + seconds

        def reload_and_wait():
            self._reload_valid_bundle()
            wait_until(self._has_recovered)

        def send_cold_burst():
            send_burst(reload_and_wait)
            self.fault_counts["cold bursts"] += 1

        faults = [
            self._kill_worker,
            self._kill_worker,
            self._kill_all_workers,
            self._suspend_worker,
            self._reload_valid_bundle,
            self._kill_worker_and_reload,
            self._reload_corrupt_bundle,
            send_cold_burst,
        ]
        pending_faults = []
        # A burst permanently enlarges the heap, so one precedes the first usage sample.
        send_cold_burst()
        # The leak check needs two samples, even on a machine where that burst takes all of `seconds`.
        while time.monotonic() + mean_interval < deadline or len(self.usage_samples) < 2:
            time.sleep(self._random.uniform(0, 2 * mean_interval))
            self.usage_samples.append(measure_resource_usage(self._service))
            pending_faults = pending_faults or self._random.sample(faults, len(faults))
            pending_faults.pop()()
            wait_until(self._has_recovered)

    def _has_recovered(self):
        get_metric, counts = self._service.get_metric, self.fault_counts
        return (
            get_metric("worker_restarts_total") == counts["kills"] + counts["hangs"]
            and get_metric("reloads_total", outcome="succeeded") == counts["reloads"]
            and get_metric("reloads_total", outcome="failed") == counts["failed reloads"]
            and get_metric("workers_live") == len(self._service.list_workers()) == WORKER_COUNT
        )

    def _kill_worker(self):
        self._random.choice(self._service.list_workers()).kill()
        self.fault_counts["kills"] += 1

    def _kill_all_workers(self):
        for worker in self._service.list_workers():
            worker.kill()
            self.fault_counts["kills"] += 1

    def _suspend_worker(self):
        self._random.choice(self._service.list_workers()).suspend()
        self.fault_counts["hangs"] += 1

    def _reload_bundle(self, bundle):
        self._bundle_link.unlink()
        self._bundle_link.symlink_to(bundle)
        self._service.process.send_signal(signal.SIGHUP)

    def _reload_valid_bundle(self):
        self.fault_counts["reloads"] += 1
        self._reload_bundle(self._valid_bundles[self.fault_counts["reloads"] % len(self._valid_bundles)])

    def _reload_corrupt_bundle(self):
        self.fault_counts["failed reloads"] += 1
        self._reload_bundle(self._corrupt_bundle)

    def _kill_worker_and_reload(self):
        self._kill_worker()
        self._reload_valid_bundle()
