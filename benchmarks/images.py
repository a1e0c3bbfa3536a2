"""Input images for the benchmarks, from the directory that the environment variable BENCHMARK_IMAGES names."""

import functools
import os
import sys
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from deformserve.models.data.discovery import scan_directory
from deformserve.models.errors import ImageError
from deformserve.models.preprocessing.decode import EncodedImage
from tests.support.images import SHARED_DIRECTORY, decode_image, encode_image

IMAGE_COUNT = 250
COCO_DIRECTORY = SHARED_DIRECTORY / "coco"
"""Has `val/` and `val.json`. Only the accuracy measurements require it."""


def get_image_directory():
    """Return BENCHMARK_IMAGES, or else the COCO validation images. Exit if the directory does not exist."""
    directory = Path(os.environ.get("BENCHMARK_IMAGES") or COCO_DIRECTORY / "val").expanduser()
    if not directory.is_dir():
        sys.exit(f"{directory} is not a directory. Pass a directory of your images: make bench IMAGES=DIRECTORY")
    return directory


def _read_jpegs(directory):
    """Yield the readable images under `directory` as RGB JPEGs, which every peer can decode."""
    for path in scan_directory(directory).image_paths:
        with suppress(ImageError, OSError):
            data = path.read_bytes()
            pixels, _ = EncodedImage(data, sys.maxsize).decode_pixels(lambda *size: size, allow_reduced_decode=False)
            is_rgb_jpeg = data.startswith(b"\xff\xd8") and decode_image(data).mode == "RGB"
            yield data if is_rgb_jpeg else encode_image(Image.fromarray(pixels), "JPEG", quality=92)


@functools.cache
def read_validation_images():
    """Return `IMAGE_COUNT` images as JPEG bytes, with repetitions if the directory has fewer."""
    images = list(islice(_read_jpegs(directory := get_image_directory()), IMAGE_COUNT))
    if not images:
        sys.exit(f"{directory} contains no readable image")
    return list(islice(cycle(images), IMAGE_COUNT))


def find_vga_image(images):
    """Return the first of the encoded `images` whose size is 640 x 480, or else the first one at that size."""
    vga_size = 640, 480
    return next((image for image in images if decode_image(image).size == vga_size), resize_jpeg(images[0], vga_size))


def resize_jpeg(image, size):
    """Return the encoded `image` as a JPEG of `size`, which is width and height."""
    return encode_image(decode_image(image).convert("RGB").resize(size), "JPEG")


def upscale_image(image, width, image_format, **save_options):
    """Return the encoded `image` at `width` and 4:3, with noise that makes the file as large as a camera's."""
    size = width, width * 3 // 4
    pixels = np.asarray(decode_image(image).resize(size, Image.Resampling.BICUBIC), np.int16)
    noise = np.random.default_rng(0).integers(-5, 6, (*pixels.shape[:2], 1), np.int16)
    return encode_image(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), image_format, **save_options)
