"""Ten times the service's peak throughput, with default settings: `python -m benchmarks.overload [BUNDLE]`."""

import asyncio
import itertools
import statistics
import time
from collections import defaultdict
from typing import Annotated, NamedTuple

import aiohttp
import psutil
import typer
import uvloop

from benchmarks.images import read_validation_images
from benchmarks.load import Body, apply_load
from benchmarks.report import describe_hardware, print_table, read_rss_mb
from tests.support.server import start_server

# A typical value, in seconds. A later response does not count as goodput.
CLIENT_TIMEOUT = 30


class RequestTiming(NamedTuple):
    end_time: float
    """Seconds since the load started."""
    latency: float


async def apply_open_loop_load(service, images, requests_per_second, seconds):
    """Post `images` at a fixed rate, and get /readyz and /metrics once per second.

    Returns:
        Lists of `RequestTiming` by path and status, and the API server process's RSS in MB for each second.
    """
    timings, rss_samples, api_process = defaultdict(list), [], psutil.Process(service.process.pid)

    async def send_request(method, path, body=None):
        send_time = time.monotonic()
        try:
            async with session.request(method, service.url + path, data=body) as response:
                await response.read()
                status = response.status
        except TimeoutError:
            status = "timeout"
        timings[path, status].append(RequestTiming(time.monotonic() - start_time, time.monotonic() - send_time))

    timeout = aiohttp.ClientTimeout(total=CLIENT_TIMEOUT)
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session,
        asyncio.TaskGroup() as tasks,
    ):
        start_time = time.monotonic()
        for index, image in zip(range(round(requests_per_second * seconds)), itertools.cycle(images)):
            arrival_offset = index / requests_per_second
            await asyncio.sleep(start_time + arrival_offset - time.monotonic())
            tasks.create_task(send_request("POST", "/v1/detect", image))
            if arrival_offset >= len(rss_samples):
                rss_samples.append(read_rss_mb(api_process))
                for path in ("/readyz", "/metrics"):
                    tasks.create_task(send_request("GET", path))
    return timings, rss_samples


def main(bundle: Annotated[str | None, typer.Argument()] = None, load_factor: float = 10, seconds: float = 90):
    print(describe_hardware("cpu"))
    images = read_validation_images()
    with start_server(*filter(None, [bundle])) as service:

        def measure_peak_throughput():
            return apply_load(f"{service.url}/v1/detect", list(map(Body, images)), 16, seconds / 4).images_per_second

        peak_before = measure_peak_throughput()
        request_rate = load_factor * peak_before
        timings, rss_samples = uvloop.run(apply_open_loop_load(service, images, request_rate, seconds))
        peak_after = measure_peak_throughput()
    rows = []
    for path, status in sorted(timings, key=str):
        latencies_ms = sorted(1e3 * timing.latency for timing in timings[path, status])
        p99_ms = latencies_ms[int(0.99 * len(latencies_ms))]
        rows.append([path, status, len(latencies_ms), statistics.median(latencies_ms), p99_ms, latencies_ms[-1]])
    print_table(f"{request_rate:.0f} requests/s", ["route", "status", "count", "median ms", "p99", "max"], rows)

    # The first third is excluded, because the queue is still filling.
    served_count = sum(seconds / 3 <= timing.end_time < seconds for timing in timings["/v1/detect", 200])
    goodput = served_count / (2 * seconds / 3)
    throughputs = [peak_before, peak_after, goodput, goodput / statistics.mean([peak_before, peak_after])]
    print_table("Images/s", ["peak before", "peak after", "in overload", "fraction of peak"], [throughputs])
    rss_mb = [rss_samples[round(fraction * (len(rss_samples) - 1))] for fraction in (0, 1 / 3, 2 / 3, 1)]
    print_table("API server process, RSS in MB", ["start", "1/3", "2/3", "end"], [rss_mb])


if __name__ == "__main__":
    typer.run(main)
