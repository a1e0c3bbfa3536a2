"""CPU time to decode and resize a JPEG, against release 0.2.1: `python -m benchmarks.decoding`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from benchmarks.images import read_validation_images
from benchmarks.release import RELEASE_NAME, build_release_environment
from benchmarks.report import describe_hardware, print_table
from tests.support.images import decode_image, encode_image

IMAGE_COUNT = 6
SIZES = {"640 x 480": (640, 480), "1080p": (1920, 1080), "12 megapixels": (4000, 3000)}
# Encoder settings and the amplitude of added noise. Huffman decoding takes a time in proportion to the file's size.
ENCODINGS = {"quality 75": (75, 0), "quality 90, noisy": (90, 5)}
RELEASE_SETUP_CODE = """
from deformserve.service.worker.decode import Photo
decode = lambda image: Photo(image, 1 << 30).decode_for(spec)
"""
CURRENT_SETUP_CODE = """
from deformserve.models.preprocessing.decode import EncodedImage
decode = lambda image: EncodedImage(image, 1 << 30).decode_resized(spec)
"""
# This parses every Huffman code and computes one gray pixel for each block, so no use of libjpeg-turbo is faster.
ENTROPY_SETUP_CODE = """
import simplejpeg
decode = lambda image: simplejpeg.decode_jpeg(image, "GRAY", min_width=1, min_height=1, strict=False)
"""
# For each directory name on stdin, this prints the mean CPU seconds of all threads for one of its images.
TIMER_CODE = """
import pathlib, sys, time
from deformserve.models.spec import InputSpec
spec = InputSpec()
for line in sys.stdin:
    images = [path.read_bytes() for path in pathlib.Path(line.strip()).iterdir()]
    start_time = time.process_time()
    for image in images:
        decode(image)
    print((time.process_time() - start_time) / len(images), flush=True)
"""


def encode_jpeg(image, size, quality, noise_amplitude):
    """Return the encoded `image` as a JPEG of `size`, with uniform noise in its luminance."""
    pixels = np.asarray(decode_image(image).convert("RGB").resize(size), np.int16)
    noise = np.random.default_rng(0).integers(-noise_amplitude, noise_amplitude + 1, (*size[::-1], 1), np.int16)
    return encode_image(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), "JPEG", quality=quality)


def generate_image_sets():
    """Yield a name and a list of JPEGs for each row."""
    images = read_validation_images()
    yield "The validation images, as they are", images[:50]
    for encoding_name, encoding in ENCODINGS.items():
        for size_name, size in SIZES.items():
            yield (
                f"{size_name}, {encoding_name}",
                [encode_jpeg(image, size, *encoding) for image in images[:IMAGE_COUNT]],
            )


def start_timer(setup_code, environment=None):
    command = [sys.executable, "-P", "-c", setup_code + TIMER_CODE]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_cpu_ms(timers, images, round_count):
    """Return each timer's CPU milliseconds for an image. The timers alternate.

    The result is the minimum over the rounds, because other load on a shared core can only add CPU time.
    """
    samples = [[] for _ in timers]
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            Path(directory, str(index)).write_bytes(image)
        for _ in range(round_count):
            for timer, timer_samples in zip(timers, samples, strict=True):
                print(directory, file=timer.stdin, flush=True)
                timer_samples.append(1000 * float(timer.stdout.readline()))
    return [min(timer_samples) for timer_samples in samples]


def main(rounds: int = 15):
    print(describe_hardware("cpu"))
    rows = []
    with (
        start_timer(RELEASE_SETUP_CODE, build_release_environment()) as release_timer,
        start_timer(CURRENT_SETUP_CODE) as current_timer,
        start_timer(ENTROPY_SETUP_CODE) as entropy_timer,
    ):
        for name, images in generate_image_sets():
            cpu_ms = measure_cpu_ms([release_timer, current_timer, entropy_timer], images, rounds)
            rows.append([name, statistics.mean(map(len, images)) / 1000, *cpu_ms, f"{cpu_ms[0] / cpu_ms[1]:.2f}x"])
    header = ["JPEG", "kB", f"{RELEASE_NAME}, ms", "Now, ms", "Huffman decoding alone, ms", "Ratio"]
    print_table("CPU time to decode and resize for the default detector", header, rows)


if __name__ == "__main__":
    typer.run(main)
