"""The API server process's CPU time per request, compared with plain FastAPI's: `python -m benchmarks.front`."""

import tempfile
import time
from pathlib import Path

import psutil
import typer

from benchmarks.images import read_validation_images
from benchmarks.load import Body, apply_load
from benchmarks.peer_servers import start_peer_server
from benchmarks.report import describe_hardware, print_table, read_rss_mb
from deformserve.export.build import build_bundle
from tests.support.server import start_server
from tests.support.tiny import build_tiny_detector


def read_cpu_seconds(*processes):
    """Return the sum of the user and system time of `processes`."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def main(seconds: float = 12, rounds: int = 5):
    """Serve a tiny model, and send each request to both servers."""
    print(describe_hardware("cpu"))
    bodies = list(map(Body, read_validation_images()))
    with tempfile.TemporaryDirectory() as bundle_directory:
        build_bundle(build_tiny_detector(), Path(bundle_directory), ["onnx"])
        with (
            start_server(bundle_directory, device="cpu") as service,
            start_peer_server("fastapi", bodies[0]) as (baseline_url, baseline_process),
        ):
            api_process, url, rows = psutil.Process(service.process.pid), f"{service.url}/v1/detect", []
            for _ in range(rounds):
                start_times = {process: read_cpu_seconds(process) for process in (api_process, baseline_process)}
                load = apply_load(url, bodies, 64, seconds, warmup_seconds=0, mirror_url=baseline_url)
                request_count = seconds * load.images_per_second
                cpu_ms = [
                    1e3 * (read_cpu_seconds(process) - start_time) / request_count
                    for process, start_time in start_times.items()
                ]
                rss_mb = read_rss_mb(api_process), max(map(read_rss_mb, service.list_workers()))
                rows.append([int(service.get_metric("images_total")), *cpu_ms, *rss_mb])
            header = ["total requests", "deformserve", "plain FastAPI", "API process MB", "worker MB"]
            print_table("CPU ms per request at 64 connections, and RSS", header, rows)

            processes = [api_process, *service.list_workers()]
            start_time = read_cpu_seconds(*processes)
            time.sleep(seconds)
            print(f"\nIdle, all processes: {(read_cpu_seconds(*processes) - start_time) / seconds:.2%} of a core")


if __name__ == "__main__":
    typer.run(main)
