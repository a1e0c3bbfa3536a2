"""The latency of each feature of the default service, on small and large inputs: `python -m benchmarks.features`."""

import tempfile
import time
from functools import partial

import psutil
import torch
import typer

from benchmarks.images import find_vga_image, read_validation_images, upscale_image
from benchmarks.load import Body, build_json_body, build_multipart_body
from benchmarks.report import describe_hardware, measure_latency, print_table, read_rss_mb
from deformserve.service.settings import MEGABYTE
from tests.support.server import run_cli, start_server


def build_requests():
    """Return each request's body, query and Accept header, by name.

    The single images have one aspect ratio, so their inference time is equal.
    """
    images = read_validation_images()[100:164]
    image = find_vga_image(images)
    jpeg_12mp = upscale_image(image, 4000, "JPEG", quality=90)
    jpeg_48mp = upscale_image(image, 8000, "JPEG", quality=90)
    return {
        "640 x 480 JPEG, raw": (Body(image), {}, "*/*"),
        "multipart": (build_multipart_body([image]), {}, "*/*"),
        "base64": (build_json_body([image]), {}, "*/*"),
        "offsets": (Body(image), {"offsets": True}, "*/*"),
        "offsets of all 100 detections": (Body(image), {"offsets": True, "threshold": 0}, "*/*"),
        "overlay in JSON": (Body(image), {"overlay": True}, "*/*"),
        "overlay as PNG": (Body(image), {}, "image/png"),
        "12 MP JPEG": (Body(jpeg_12mp), {}, "*/*"),
        "12 MP JPEG, base64": (build_json_body([jpeg_12mp]), {}, "*/*"),
        "12 MP JPEG, overlay as JPEG": (Body(jpeg_12mp), {}, "image/jpeg"),
        "12 MP JPEG, overlay as PNG": (Body(jpeg_12mp), {}, "image/png"),
        "12 MP PNG": (Body(upscale_image(image, 4000, "PNG", compress_level=1)), {}, "*/*"),
        "12 MP WebP": (Body(upscale_image(image, 4000, "WEBP", method=0)), {}, "*/*"),
        "12 MP TIFF": (Body(upscale_image(image, 4000, "TIFF")), {}, "*/*"),
        "48 MP JPEG": (Body(jpeg_48mp), {}, "*/*"),
        "48 MP JPEG, overlay as JPEG": (Body(jpeg_48mp), {}, "image/jpeg"),
        "64 JPEGs, multipart": (build_multipart_body(images), {}, "*/*"),
        "64 JPEGs, base64": (build_json_body(images), {}, "*/*"),
    }


def send_request(service, body, query, accept):
    service.detect(body.content, {"Content-Type": body.content_type, "Accept": accept}, **query).raise_for_status()


def benchmark_requests(device):
    requests, latencies = build_requests(), {}
    with start_server(device=device) as service:
        for is_batch, round_count in ((False, 15), (True, 3)):
            calls = {
                name: partial(send_request, service, body, query, accept)
                for name, (body, query, accept) in requests.items()
                if (body.image_count > 1) == is_batch
            }
            latencies |= measure_latency(calls, "cpu", 1, round_count)
        rows = [[name, len(body.content) / MEGABYTE, 1e3 * latencies[name]] for name, (body, _, _) in requests.items()]
        print_table("One request at a time", ["request", "body MB", "median ms"], rows)
        api_mb = read_rss_mb(psutil.Process(service.process.pid))
        worker_mb = max(map(read_rss_mb, service.list_workers()))
        print(f"\nFinal RSS: {api_mb:.0f} MB in the API server process, and {worker_mb:.0f} MB in the largest worker")


def benchmark_startup(device):
    with tempfile.TemporaryDirectory() as cache_directory:

        def start_and_stop_server():
            with start_server(device=device, cache=cache_directory):
                pass

        commands = {
            "--help": partial(run_cli, "--help"),
            "first start, with its export": start_and_stop_server,
            "later start": start_and_stop_server,
        }
        rows = []
        for name, run_command in commands.items():
            start_time = time.perf_counter()
            run_command()
            rows.append([name, time.perf_counter() - start_time])
    print_table("Commands", ["", "seconds"], rows)


def main(device: str = "cuda" if torch.cuda.is_available() else "cpu", startup: bool = True):
    print(describe_hardware(device))
    benchmark_requests(device)
    if startup:
        benchmark_startup(device)


if __name__ == "__main__":
    typer.run(main)
