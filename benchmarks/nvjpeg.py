"""Batched nvJPEG decoding, compared with the service's decoder on all cores: `python -m benchmarks.nvjpeg`."""

from concurrent.futures import ThreadPoolExecutor

import loky
import torch
import typer
from torchvision.io import ImageReadMode, decode_jpeg

from benchmarks.images import read_validation_images
from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.spec import InputSpec


def main(device: str = "cuda", batch_size: int = 64):
    """torchvision's row neither resizes nor converts colors, so it is an upper bound for a decoder on `device`."""
    print(describe_hardware(device))
    images = read_validation_images()[:batch_size]
    buffers = [torch.frombuffer(bytearray(image), dtype=torch.uint8) for image in images]
    with ThreadPoolExecutor(loky.cpu_count()) as executor:
        implementations = {
            "deformserve, one thread for each core": lambda: list(
                executor.map(lambda image: EncodedImage(image, 1 << 30).decode_resized(InputSpec()), images)
            ),
            f"torchvision on {device}, one batch": lambda: decode_jpeg(buffers, ImageReadMode.RGB, device),
        }
        latencies = measure_latency(implementations, device, call_count=2)
    rows = [[name, len(images) / latency] for name, latency in latencies.items()]
    print_table("JPEG decoding", ["", "images/s"], rows)


if __name__ == "__main__":
    typer.run(main)
