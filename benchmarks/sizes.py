"""The default detector's speed and accuracy at each input size: `python -m benchmarks.sizes`."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import torch
import typer

from benchmarks.accuracy import measure_coco_ap
from benchmarks.exports import export_default
from benchmarks.images import read_validation_images
from benchmarks.report import describe_hardware, print_table
from tests.support.server import start_server

SIZES = 640, 800, 1024


def measure_size(size, precision, images, measures_ap):
    """Return a table row: the target, milliseconds for one image at a time, images per second in a backlog, and AP."""
    with (
        start_server(default_bundle=export_default(), size=size, precision=precision) as service,
        ThreadPoolExecutor(8) as client_pool,
    ):
        # This also compiles what the timed requests use.
        actual_ap = measure_coco_ap(service) if measures_ap else None
        if actual_ap is None:
            list(client_pool.map(service.detect_one, images))
        start_time = time.perf_counter()
        list(client_pool.map(service.detect_one, images))
        throughput, start_time = len(images) / (time.perf_counter() - start_time), time.perf_counter()
        list(map(service.detect_one, sequential_images := images[: len(images) // 2]))
        latency_ms = 1e3 * (time.perf_counter() - start_time) / len(sequential_images)
        worker, *_ = service.client.get("/v1/models").json()["models"][0]["workers"]
    return [size, f"{worker['runtime']} {worker['precision']}", latency_ms, throughput, actual_ap or "not measured"]


def main(
    sizes: Annotated[list[int] | None, typer.Argument()] = None,
    precision: str = "auto",
    images: Annotated[int, typer.Option(min=2, help="Timed images at each size.")] = 24,
    ap: Annotated[bool, typer.Option(help="Also measure AP on the labeled COCO images.")] = False,
):
    print(describe_hardware("cuda" if torch.cuda.is_available() else "cpu"))
    rows = [measure_size(size, precision, read_validation_images()[:images], ap) for size in sizes or SIZES]
    print_table("The default detector over HTTP", ["size", "target", "ms, one at a time", "images/s", "AP"], rows)


if __name__ == "__main__":
    typer.run(main)
