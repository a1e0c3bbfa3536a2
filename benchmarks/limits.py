"""Loads that test the queue's limits, with default settings: `python -m benchmarks.limits COMMAND [BUNDLE]`."""

import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Annotated

import typer
import uvloop

from benchmarks import log_messages
from benchmarks.images import read_validation_images
from benchmarks.load import build_multipart_body
from benchmarks.overload import apply_open_loop_load
from benchmarks.report import describe_hardware, print_table
from deformserve.service.settings import MEGABYTE
from tests.support.images import make_encoded_image
from tests.support.large_requests import make_noise_image, read_at_rate, read_peak_rss, request_overlays
from tests.support.server import start_server

app = typer.Typer(add_completion=False)
BundleArgument = Annotated[str | None, typer.Argument()]


def print_peak_memory(title, service, statuses):
    peaks_mb = [read_peak_rss(process.pid) / MEGABYTE for process in (service.process, *service.list_workers())]
    rows = [[str(dict(Counter(statuses))), peaks_mb[0], sum(peaks_mb[1:])]]
    print_table(title, ["statuses", "API process, peak MB", "workers, peak MB"], rows)


@app.command("slow-readers")
def measure_slow_readers(
    bundle: BundleArgument = None,
    clients: int = 8,
    megabytes: int = 219,
    bytes_per_second: int = 130_000,
    seconds: int = 400,
):
    """Request `megabytes` of overlays from each client, and read the responses slowly for up to `seconds`."""
    print(describe_hardware("cpu"))
    with start_server(*filter(None, [bundle])) as service, ExitStack() as stack:
        image, deadline = make_noise_image(2000), time.monotonic() + seconds
        image_count = megabytes * MEGABYTE // len(service.detect(image, view="photo", legend=False).content)

        def read_response(connection):
            response, start_time = connection.getresponse(), time.monotonic()
            read_at_rate(response, bytes_per_second, lambda: time.monotonic() > deadline)
            response_mb = int(response.headers["content-length"]) / MEGABYTE
            return response.status, response_mb, time.monotonic() - start_time, time.monotonic() < deadline

        connections = [stack.enter_context(request_overlays(service, image, image_count)) for _ in range(clients)]
        rows = list(stack.enter_context(ThreadPoolExecutor(clients)).map(read_response, connections))
        print_table("Clients", ["status", "response MB", "seconds reading", "closed by the service"], rows)
        print_peak_memory("Slow readers", service, [status for status, *_ in rows])


@app.command("uploads")
def measure_uploads(
    bundle: BundleArgument = None, clients: int = 12, megabytes: int = 105, images: int = 1, rounds: int = 3
):
    """Send a multipart body of `megabytes`, in `images` parts, from all clients concurrently, `rounds` times."""
    print(describe_hardware("cpu"))
    body = build_multipart_body([make_encoded_image().ljust(megabytes * MEGABYTE // images, b"\0")] * images)
    with start_server(*filter(None, [bundle])) as service, ThreadPoolExecutor(clients) as executor:

        def upload_body(_):
            view = memoryview(body.content)
            chunks = (bytes(view[start : start + MEGABYTE]) for start in range(0, len(view), MEGABYTE))
            return service.detect(chunks, {"Content-Type": body.content_type}).status_code

        statuses = [status for _ in range(rounds) for status in executor.map(upload_body, range(clients))]
        print_peak_memory("Uploads", service, statuses)


@app.command("bursts")
def measure_bursts(bundle: BundleArgument = None, requests: int = 500, seconds: float = 5):
    """Send `requests` in `seconds` from clients with a 30 s timeout: after the start, when warm, and around SIGHUP."""
    print(describe_hardware("cpu"))
    images, rows = read_validation_images(), []
    with start_server(*filter(None, [bundle])) as service:
        for phase in ("after start", "warm", "after a reload", "during a reload"):
            if "reload" in phase:
                service.process.send_signal(signal.SIGHUP)
            if phase == "after a reload":
                service.wait_for_log(log_messages.RELOAD_SUCCEEDED)
            timings, _ = uvloop.run(apply_open_loop_load(service, images, requests / seconds, seconds))
            for path, status in sorted(timings, key=str):
                if path == "/v1/detect":
                    latencies = [timing.latency for timing in timings[path, status]]
                    rows.append([phase, status, len(latencies), statistics.median(latencies), max(latencies)])
    print_table("Bursts", ["phase", "status", "count", "median s", "max s"], rows)


if __name__ == "__main__":
    app()
