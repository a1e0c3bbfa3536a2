"""Real faults under load, none of which may fail a request or change a result: `python -m benchmarks.faults`."""

import itertools
import json
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import typer
from torchvision.ops import box_iou

from benchmarks import log_messages
from benchmarks.exports import export_default
from benchmarks.images import read_validation_images, resize_jpeg
from benchmarks.report import describe_hardware, print_table
from deformserve.export.bundle import MANIFEST_FILE
from tests.support.server import start_server, wait_until

# At this input size, the CUDA graphs of the load's shapes exceed a worker's graph memory limit.
GPU_LONG_SIDE = 1280
FAULT_TIMEOUT = 60


def copy_with_long_side(bundle, output_directory, long_side):
    manifest = json.loads((shutil.copytree(bundle, output_directory) / MANIFEST_FILE).read_text())
    manifest["spec"]["input"]["long_side"] = long_side
    (output_directory / MANIFEST_FILE).write_text(json.dumps(manifest))
    return output_directory


def list_reference_cases(service, max_count):
    """Return up to `max_count` JPEGs of different aspect ratios, each with its best detection on the idle service."""
    cases = []
    for index, original_image in enumerate(read_validation_images()[:max_count]):
        short_side = 640 - 16 * (index // 2)
        image = resize_jpeg(original_image, (640, short_side) if index % 2 else (short_side, 640))
        cases += [(image, detection) for detection in service.detect_one(image, threshold=0.8)["detections"][:1]]
    assert len(cases) >= max_count // 2, f"only {len(cases)} of {max_count} images have a score of 0.8 or more"
    return cases


def contains_detection(result, expected):
    return any(
        actual["label"] == expected["label"]
        and abs(actual["score"] - expected["score"]) < 0.1
        and box_iou(torch.tensor([actual["box"]]), torch.tensor([expected["box"]])) > 0.8
        for actual in result["detections"]
    )


class CheckedLoad:
    """Clients that send copies of one image in each request, and record every incorrect response."""

    def __init__(self, service, cases, batch_sizes):
        self._service, self._requests = service, itertools.cycle(itertools.product(batch_sizes, cases))
        self._stop_event = threading.Event()
        self.latencies, self.failures = [], []

    def _send_requests(self):
        while not self._stop_event.is_set():
            batch_size, (image, expected) = next(self._requests)
            start_time = time.perf_counter()
            response = self._service.detect(files=[("file", ("", image))] * batch_size)
            results = response.json().get("results", [])
            if [contains_detection(result, expected) for result in results] != [True] * batch_size:
                self.failures.append((response.status_code, expected, response.text[:300]))
            self.latencies.append(time.perf_counter() - start_time)

    def wait_for_responses(self, response_count):
        expected_count = len(self.latencies) + response_count
        wait_until(lambda: len(self.latencies) >= expected_count, FAULT_TIMEOUT)

    @contextmanager
    def run_clients(self, client_count):
        with ThreadPoolExecutor(client_count) as executor:
            futures = [executor.submit(self._send_requests) for _ in range(client_count)]
            try:
                yield
            finally:
                self._stop_event.set()
        for future in futures:
            future.result()


def wait_for_eviction(service):
    wait_until(lambda: service.read_log().count(log_messages.GRAPH_EVICTED) >= 5, FAULT_TIMEOUT)


def exhaust_gpu_memory(service):
    """Allocate the GPU's free memory, as another process might, until an allocation fails in the worker."""
    blocks = []

    def check_and_allocate():
        # The check comes first, so that the memory that the worker frees for its retry is not allocated here.
        if service.get_metric("out_of_memory_total"):
            return True
        for block_bytes in (8 << 30, 512 << 20, 32 << 20):
            with suppress(torch.OutOfMemoryError):
                while True:
                    blocks.append(torch.empty(block_bytes, dtype=torch.uint8, device="cuda"))
        return False

    try:
        wait_until(check_and_allocate, FAULT_TIMEOUT)
    finally:
        blocks.clear()
        torch.cuda.empty_cache()


def kill_worker(service):
    restart_count = service.get_metric("worker_restarts_total")
    service.list_workers()[0].kill()
    wait_until(
        lambda: service.get_metric("worker_restarts_total") > restart_count and service.get_metric("ready"),
        FAULT_TIMEOUT,
    )


def reload_bundle(service):
    service.process.send_signal(signal.SIGHUP)
    wait_until(
        lambda: log_messages.RELOAD_SUCCEEDED in service.read_log() and len(service.list_workers()) == 1, FAULT_TIMEOUT
    )


def run_faults(service, load, faults):
    """Inject each of `faults` under `load`, print a table, and return the names of those that timed out."""
    rows, timed_out_faults = [], []
    try:
        with load.run_clients(6):
            for name, inject_fault in faults.items():
                first_index, start_time = len(load.latencies), time.perf_counter()
                try:
                    inject_fault(service)
                except AssertionError as error:  # From `wait_until`. The remaining faults are independent of this one.
                    print(f"{name}: {error}")
                    timed_out_faults.append(name)
                seconds = time.perf_counter() - start_time
                load.wait_for_responses(12)
                latencies = load.latencies[first_index:]
                restart_count = int(service.get_metric("worker_restarts_total"))
                rows.append([name, seconds, len(latencies), max(latencies), len(load.failures), restart_count])
    finally:
        header = ["fault", "seconds", "requests", "max latency, s", "total failures", "total restarts"]
        print_table("Faults under load", header, rows)
        warnings = [line for line in service.read_log().splitlines() if " INFO " not in line and " DEBUG " not in line]
        print("", *warnings[:60], sep="\n")
    return timed_out_faults


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu"):
    print(describe_hardware(device))
    is_gpu = device == "cuda"
    faults = {"graph eviction": wait_for_eviction, "out of memory": exhaust_gpu_memory} if is_gpu else {}
    faults |= {"worker kill": kill_worker, "reload": reload_bundle}
    with tempfile.TemporaryDirectory() as directory:
        bundle = copy_with_long_side(export_default(), Path(directory, "bundle"), GPU_LONG_SIDE if is_gpu else 640)
        with start_server(bundle, device=device, workers=1, log_level="debug", log_format="text") as service:
            load = CheckedLoad(service, list_reference_cases(service, 32 if is_gpu else 4), (16, 3) if is_gpu else (2,))
            timed_out_faults = run_faults(service, load, faults)
            assert load.failures == [], load.failures[:3]
            assert not timed_out_faults, f"{timed_out_faults} exceeded FAULT_TIMEOUT ({FAULT_TIMEOUT} s)"
            restart_count = service.get_metric("worker_restarts_total")
            assert restart_count == 1, f"worker_restarts_total is {restart_count}, but 1 worker was killed"


if __name__ == "__main__":
    typer.run(main)
