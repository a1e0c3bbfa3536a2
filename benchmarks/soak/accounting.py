"""Checks that the clients, the log and the metrics agree, and that resource usage does not grow."""

import json
import statistics
from collections import Counter
from typing import NamedTuple

import psutil

from benchmarks.report import read_rss_mb
from benchmarks.soak.traffic import IMAGES, ROUTE
from tests.support.server import wait_until


class ResourceUsage(NamedTuple):
    api_rss_mb: float
    worker_rss_mb: float
    """The maximum over the workers."""
    descriptor_count: int
    """The API server process's file descriptors, excluding client connections."""


def measure_resource_usage(service):
    api_process, port = psutil.Process(service.process.pid), service.client.base_url.port
    # Retry until no connection opens or closes between the two counts.
    while True:
        descriptor_count = api_process.num_fds()
        connection_count = sum(connection.laddr.port == port for connection in api_process.net_connections("tcp"))
        if descriptor_count == api_process.num_fds():
            worker_rss_mb = max(map(read_rss_mb, service.list_workers()))
            return ResourceUsage(read_rss_mb(api_process), worker_rss_mb, descriptor_count - connection_count)


def check_resource_usage(samples):
    """Assert that usage did not grow from the second quarter of `samples` to the last, and return both medians."""
    quarter_length = max(1, len(samples) // 4)
    early, late = (
        ResourceUsage(*map(statistics.median, zip(*quarter, strict=True)))
        for quarter in (samples[quarter_length : 2 * quarter_length], samples[-quarter_length:])
    )
    assert late.descriptor_count <= early.descriptor_count, (early, late)
    assert late.api_rss_mb < 1.1 * early.api_rss_mb, (early, late)
    assert late.worker_rss_mb < 1.1 * early.worker_rss_mb, (early, late)
    return early, late


def read_access_log(service):
    """Return the complete log entries of requests to `ROUTE`."""
    return [entry for entry in map(json.loads, service.read_log().split("\n")[:-1]) if entry.get("route") == ROUTE]


def check_request_accounting(service, records):
    """Assert that the log and the metrics match `records`, by request ID, and return the number of images served."""
    # The traffic generator first sent each image once, to obtain its expected result.
    request_count = len(IMAGES) + len(records)
    wait_until(
        lambda: len(read_access_log(service)) == service.get_metric("requests_total", route=ROUTE) >= request_count, 20
    )
    entries = read_access_log(service)
    statuses = {entry["request_id"]: entry["status"] for entry in entries}
    assert len(entries) == len(statuses) == request_count
    for request_id, record in records.items():
        assert statuses[request_id] in ((200, 499) if record.status is None else (record.status,)), request_id
    for status, count in Counter(statuses.values()).items():
        assert service.get_metric("requests_total", route=ROUTE, status=str(status)) == count
    image_count = len(IMAGES) + sum(
        record.image_count for request_id, record in records.items() if statuses[request_id] == 200
    )
    assert (service.get_metric("images_total"), service.get_metric("queue_depth")) == (image_count, 0)
    wait_until(lambda: service.get_metric("queue_bytes") == 0, 20)
    assert service.get_metric("request_seconds_count", route=ROUTE) == len(entries)
    assert service.get_metric("best_score_count") == service.get_metric("batch_size_sum") >= image_count
    assert "Traceback" not in service.read_log()
    return image_count
