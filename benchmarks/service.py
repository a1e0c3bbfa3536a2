"""The default detector's first start, accuracy and throughput over HTTP: `python -m benchmarks.service`."""

import os
import tempfile
import time

import psutil
import torch
import typer

from benchmarks import log_messages
from benchmarks.accuracy import measure_coco_ap
from benchmarks.detector import GPU_BATCHES_PER_ROUND, decode_batch, load_default_runtime, run_pipelined
from benchmarks.images import find_vga_image, read_validation_images
from benchmarks.load import Body, apply_load, build_multipart_body
from benchmarks.report import describe_hardware, measure_latency, print_table, read_rss_mb
from deformserve.service.settings import MEGABYTE
from tests.support.accuracy import MAX_AP_LOSS, REFERENCE_AP
from tests.support.server import start_server

_GPU_BATCH_SIZE = 16


def measure_load(service, bodies, connection_count, seconds):
    """Return a table row: the load, its throughput and latency, the mean batch size and the cores in use."""
    processes = [api_process := psutil.Process(service.process.pid), *api_process.children(recursive=True)]
    initial_images, initial_batches = service.get_metric("batch_size_sum"), service.get_metric("batch_size_count")
    for process in processes:
        process.cpu_percent()
    load = apply_load(f"{service.url}/v1/detect", bodies, connection_count, seconds, warmup_seconds=1)
    api_cores, *worker_cores = (process.cpu_percent() / 100 for process in processes)
    image_count = service.get_metric("batch_size_sum") - initial_images
    batch_count = service.get_metric("batch_size_count") - initial_batches
    return [bodies[0].image_count, connection_count, *load[:3], image_count / batch_count, api_cores, sum(worker_cores)]


def benchmark_throughput(service, device, seconds):
    """Print a row for each load, and return the best images per second with one image per request."""
    images = read_validation_images()
    single_bodies = list(map(Body, images))
    batch_bodies = [build_multipart_body(images[start : start + 8]) for start in range(0, len(images) - 8, 8)]
    loads = [(single_bodies, 1), (single_bodies, 8)]
    if device == "cuda":
        loads += [(single_bodies, 64), (single_bodies, 256), (batch_bodies, 48)]
        # This untimed load captures the CUDA graphs of the shapes that the worker's warmup does not cover.
        apply_load(f"{service.url}/v1/detect", single_bodies, 256, seconds)
    rows = [measure_load(service, bodies, connection_count, seconds) for bodies, connection_count in loads]
    header = ["images per request", "connections", "images/s", "median ms", "p99 ms", "mean batch size"]
    print_table("JPEGs of mixed shapes over HTTP", [*header, "API cores", "worker cores"], rows)
    worker_mb, gpu_mb = read_rss_mb(service.list_workers()[0]), service.get_metric("gpu_memory_used_bytes") / MEGABYTE
    print(f"\nWorker RSS: {worker_mb:.0f} MB. GPU memory in use: {gpu_mb:.0f} MB")
    return max(images_per_second for images_per_request, _, images_per_second, *_ in rows if images_per_request == 1)


def measure_bare_gpu_throughput():
    """Return the model's images per second with no service around it, in full batches of one shape."""
    _, runtime = load_default_runtime(0)
    batch = decode_batch([find_vga_image(read_validation_images())] * _GPU_BATCH_SIZE)
    runtime.warm_up_shape(batch.padded_size, _GPU_BATCH_SIZE)
    (latency,) = measure_latency({"bare": lambda: run_pipelined(runtime, batch)}, "cuda", 1).values()
    return GPU_BATCHES_PER_ROUND * _GPU_BATCH_SIZE / latency


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu", seconds: float = 4):
    print(describe_hardware(device))
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        start_time = time.perf_counter()
        with start_server(device=device, workers=1, cache=cache_directory, log_format="text") as service:
            print(service.read_log(), f"First start: ready in {time.perf_counter() - start_time:.1f} s", sep="")
            skipped_target = log_messages.TARGET_SKIPPED in service.read_log()
            actual_ap = measure_coco_ap(service)
            service_throughput = benchmark_throughput(service, device, seconds)
            assert service.get_metric("worker_restarts_total") == 0, service.read_log()[-3000:]
    if device == "cuda":
        fraction = service_throughput / (bare_throughput := measure_bare_gpu_throughput())
        print(f"Single images over HTTP reach {fraction:.0%} of the bare model's {bare_throughput:.0f} images/s")
    assert not skipped_target, "the worker skipped its first execution target; the log above has the reason"
    if actual_ap is not None:
        assert abs(actual_ap - REFERENCE_AP) <= MAX_AP_LOSS, f"AP is {actual_ap}; expected {REFERENCE_AP}"


if __name__ == "__main__":
    typer.run(main)
