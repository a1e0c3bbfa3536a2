"""Run the traffic and the faults concurrently against one server, and then check the accounting."""

import asyncio
import statistics
from collections import Counter

import psutil
import uvloop

from benchmarks.soak.accounting import check_request_accounting, check_resource_usage
from benchmarks.soak.faults import WORKER_COUNT, FaultInjector
from benchmarks.soak.traffic import SLOW_READ_SECONDS, TrafficGenerator
from deformserve.export.bundle import read_manifest
from tests.support.bundles import copy_with_labels, corrupt_reference_outputs
from tests.support.server import start_cpu_server, wait_until

QUEUE_SECONDS = 1


def run_soak(bundle, work_directory, seconds, requests_per_second, fault_interval, seed=0):
    """Run the soak test, and raise `AssertionError` if a check fails.

    Args:
        work_directory: receives modified copies of `bundle`.
        fault_interval: mean seconds between a recovery and the next fault.

    Returns:
        Counts and latencies by name, and the median `ResourceUsage` in the run's second and last quarters.
    """
    valid_bundles = [bundle, copy_with_labels(bundle, work_directory / "other", "other")]
    corrupt_bundle = corrupt_reference_outputs(bundle, work_directory / "corrupt")
    labels_by_digest = {manifest.digest: set(manifest.spec.labels) for manifest in map(read_manifest, valid_bundles)}
    (bundle_link := work_directory / "current").symlink_to(bundle)
    limits = {"max_body_mb": 2, "heartbeat_timeout": 4, "body_timeout": 3, "queue_seconds": QUEUE_SECONDS}
    with start_cpu_server(bundle_link, workers=WORKER_COUNT, runtime="onnx", max_batch=4, **limits) as service:
        traffic = TrafficGenerator(service, labels_by_digest, seed)
        injector = FaultInjector(service, bundle_link, valid_bundles, corrupt_bundle, seed)

        async def run_traffic_and_faults():
            loop = asyncio.get_running_loop()

            def send_burst(reload_bundle):
                asyncio.run_coroutine_threadsafe(traffic.send_burst(reload_bundle), loop).result()

            await asyncio.gather(
                traffic.send_requests(seconds, requests_per_second),
                traffic.run_slow_readers(seconds - SLOW_READ_SECONDS),
                asyncio.to_thread(injector.inject_faults, seconds, fault_interval, send_burst),
            )

        uvloop.run(run_traffic_and_faults())
        image_count = check_request_accounting(service, traffic.records)
        wait_until(lambda: len(psutil.Process(service.process.pid).net_connections("tcp")) <= 2, 20)
    early_usage, late_usage = check_resource_usage(injector.usage_samples)
    percentiles = statistics.quantiles(traffic.latencies, n=100)
    summary = {
        **Counter(f"{record.category} requests" for record in traffic.records.values()),
        **injector.fault_counts,
        "images served": image_count,
        "median ms": 1e3 * percentiles[49],
        "p99 ms": 1e3 * percentiles[98],
        "max ms": 1e3 * max(traffic.latencies),
        "max burst latency, ms": 1e3 * max(traffic.burst_latencies),
    }
    return summary, early_usage, late_usage
