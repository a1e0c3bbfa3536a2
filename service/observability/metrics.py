"""Prometheus metrics. The API process stores all of them, so counts are exact across worker restarts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from deformserve.export.runtime.target import ExecutionTarget
from deformserve.service.messages import BatchStats, Timings

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)
_SCORE_BUCKETS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_OFFSET_BUCKETS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
_ALERTED_STATUSES = (200, 429, 500, 504)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics:
    """The service's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"deformserve_{name}", description, labels, registry=registry)

        def create_gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"deformserve_{name}", description, labels, registry=registry)

        def create_histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"deformserve_{name}", description, labels, registry=registry, buckets=buckets)

        self._requests_total = create_counter("requests_total", "HTTP requests.", "route", "status")
        self._request_seconds = create_histogram(
            "request_seconds", "Request latency.", _LATENCY_BUCKETS, "route", "outcome"
        )
        self._request_series: dict[tuple[str, int], tuple[Counter, Histogram]] = {}
        self.images_total = create_counter("images_total", "Images in successful requests.")
        self._batch_size = create_histogram("batch_size", "Images in each batch that ran.", (1, 2, 4, 8, 16, 32, 64))
        self.queue_depth = create_gauge("queue_depth", "Images accepted and not yet finished.")
        self.queue_bytes = create_gauge(
            "queue_bytes", "Bytes of requests and unsent responses that count against QUEUE_MB."
        )
        self.workers_live = create_gauge("workers_live", "Workers that are ready.")
        self.worker_restarts_total = create_counter("worker_restarts_total", "Worker restarts.")
        self.workers_desired = create_gauge("workers_wanted", "Configured number of workers.")
        self.ready = create_gauge("ready", "1 while /readyz returns 200.")
        self.out_of_memory_total = create_counter(
            "out_of_memory_total", "Batches that did not fit in memory, and were retried."
        )
        reloads = create_counter("reloads_total", "Bundle reloads.", "outcome")
        self._reloads_by_success = {True: reloads.labels("succeeded"), False: reloads.labels("failed")}
        self._last_reload_failed = create_gauge("last_reload_failed", "1 if the most recent reload failed.")
        self._best_score = create_histogram(
            "best_score", "The highest score in each image, before any threshold.", _SCORE_BUCKETS
        )
        self._offset_cells = create_histogram(
            "offset_cells", "The mean offset of the last deformable layer, in a sample of the images.", _OFFSET_BUCKETS
        )
        stage_seconds = create_histogram(
            "stage_seconds", "Time that an image spent in each stage.", _LATENCY_BUCKETS, "stage"
        )
        self._queue_seconds, self._decode_seconds, self._infer_seconds, self._draw_seconds = map(
            stage_seconds.labels, ("queue", "decode", "infer", "draw")
        )

    def initialize_route_series(self, routes: Iterable[str]) -> None:
        """Initialize the inference routes' series to zero, because Prometheus misses a new series' first increase."""
        for route in routes:
            if route.endswith(("/detect", "/infer")):
                self._request_seconds.labels(route, "served")
                for status in _ALERTED_STATUSES:
                    self._requests_total.labels(route, status)

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        """Count a request and record its latency."""
        # `labels` takes longer than the two updates.
        if (series := self._request_series.get((route, status))) is None:
            # Rejections are immediate. Without their own label, they would hide high latency during an overload.
            outcome = "refused" if 400 <= status < 499 else "served"
            series = self._requests_total.labels(route, status), self._request_seconds.labels(route, outcome)
            self._request_series[route, status] = series
        counter, histogram = series
        counter.inc()
        histogram.observe(seconds)

    def observe_batch(self, stats: BatchStats) -> None:
        """Record a batch's size and drift statistics."""
        self._batch_size.observe(len(stats.best_scores))
        # One NaN would make a histogram's sum NaN until the next restart.
        for score in filter(math.isfinite, stats.best_scores):
            self._best_score.observe(score)
        if stats.offset_cells is not None and math.isfinite(stats.offset_cells):
            self._offset_cells.observe(stats.offset_cells)

    def observe_reload(self, succeeded: bool) -> None:
        """Count a reload and record its outcome."""
        self._reloads_by_success[succeeded].inc()
        self._last_reload_failed.set(not succeeded)

    def observe_stages(self, timings: Timings, total_seconds: float) -> None:
        """Record one job's stage durations. The part of `total_seconds` that is not in `timings` is queue time."""
        processing_seconds = timings.decode_seconds + timings.infer_seconds + (timings.draw_seconds or 0.0)
        self._queue_seconds.observe(max(0.0, total_seconds - processing_seconds))
        self._decode_seconds.observe(timings.decode_seconds)
        self._infer_seconds.observe(timings.infer_seconds)
        if timings.draw_seconds is not None:
            self._draw_seconds.observe(timings.draw_seconds)


class WorkerCollector(Collector):
    """Counts workers by model name, digest and target at each scrape, so a replaced model has no stale series."""

    def __init__(self, count_ready_workers: Callable[[], Mapping[tuple[str, str, ExecutionTarget], int]]) -> None:
        self._count_ready_workers = count_ready_workers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = "model", "digest", "runtime", "precision", "device"
        family = GaugeMetricFamily("deformserve_model_info", "Ready workers, by model and target.", labels=labels)
        for (model, digest, target), worker_count in self._count_ready_workers().items():
            family.add_metric([model, digest, target.runtime, target.precision, target.device], worker_count)
        yield family
