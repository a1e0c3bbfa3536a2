"""The latency of each interface to the default detector: `python -m benchmarks.interfaces`."""

import base64
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tritonclient.http as triton
import typer

from benchmarks.images import find_vga_image, read_validation_images, upscale_image
from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.client import Client
from deformserve.client.local import LocalDetector
from tests.support.images import decode_image
from tests.support.server import run_cli, start_server

FEATURE_PARAMS = {
    "boxes": {},
    "offsets": {"offsets": True},
    "offsets at depth 3": {"offsets": True, "depth": 3},
    "dilation map": {"dilation": True},
    "overview": {"overlay": True},
    "overview as PNG": {"overlay": True, "overlay_format": "png"},
    "sampling": {"view": "sampling"},
    "points at depth 3": {"view": "points", "depth": 3},
    "bins, zoomed": {"view": "bins", "zoom": True},
    "pyramid": {"view": "pyramid"},
    "heat map": {"view": "dilation"},
}


def infer_v2(client, images, binary):
    elements = np.array(images if binary else list(map(base64.b64encode, images)), object)
    client.infer("default", [triton.InferInput("image", [len(images)], "BYTES").set_data_from_numpy(elements, binary)])


def print_latency_table(title, functions, inputs, round_count):
    """Measure each of `functions` (the rows) on each of `inputs` (the columns). Both are dictionaries by name."""
    calls = {
        (row, column): partial(function, argument)
        for row, function in functions.items()
        for column, argument in inputs.items()
    }
    latencies = measure_latency(calls, "cpu", 1, round_count)
    rows = [[row, *(1e3 * latencies[row, column] for column in inputs)] for row in functions]
    print_table(title, ["median ms", *inputs], rows)


def main(bundle: Path | None = None, rounds: int = 9):
    print(describe_hardware("cpu"))
    batch_images = read_validation_images()[100:132]
    small_image = find_vga_image(batch_images)
    single_images = {"640 x 480 JPEG": small_image, "12 MP JPEG": upscale_image(small_image, 4000, "JPEG", quality=90)}
    with (
        start_server(*filter(None, [bundle]), device="cpu") as service,
        Client(service.url) as client,
        LocalDetector(bundle, device="cpu") as local_detector,
        triton.InferenceServerClient(service.url.removeprefix("http://")) as triton_client,
        tempfile.TemporaryDirectory() as image_directory,
    ):
        features = {name: partial(client.detect, **params) for name, params in FEATURE_PARAMS.items()}
        print_latency_table("Features, through `Client`", features, single_images, rounds)

        def post_multipart(images):
            service.detect(files=[("file", image) for image in images]).raise_for_status()

        def run_detect_command(images, options):
            paths = [Path(image_directory, f"{index}.jpg") for index in range(len(images))]
            for path, image in zip(paths, images, strict=True):
                path.write_bytes(image)
            run_cli("detect", *paths, *options).check_returncode()

        local_options = ["--device", "cpu", *(["--bundle", bundle] if bundle else [])]
        interfaces = {
            "`/v1/detect`": post_multipart,
            "`/v2`, binary": partial(infer_v2, triton_client, binary=True),
            "`/v2`, JSON": partial(infer_v2, triton_client, binary=False),
            "`Client`": lambda images: list(client.detect_many(images)),
            "`LocalDetector`": lambda images: list(local_detector.detect_many(images)),
            "`LocalDetector`, Pillow input": lambda images: list(local_detector.detect_many(map(decode_image, images))),
            "`detect --url`": partial(run_detect_command, options=["--url", service.url]),
            "`detect`": partial(run_detect_command, options=local_options),
        }
        inputs = {name: [image] for name, image in single_images.items()} | {f"{len(batch_images)} JPEGs": batch_images}
        print_latency_table("Boxes, through each interface", interfaces, inputs, max(1, rounds // 3))


if __name__ == "__main__":
    typer.run(main)
