"""Reads image files for export and training, with the decoder that the service uses."""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from deformserve.models.data.discovery import scan_directory
from deformserve.models.errors import DeformserveError, ImageError
from deformserve.models.preprocessing.decode import EncodedImage
from deformserve.models.spec import InputSpec

MAX_CALIBRATION_IMAGES = 128


def read_image(path: Path, spec: InputSpec, *, max_pixels: int = sys.maxsize) -> tuple[NDArray[Any], tuple[int, int]]:
    """Decode the image at `path`, and resize it according to `spec`.

    Returns:
        RGB uint8 [H, W, 3], and the original width and height after the EXIF orientation is applied.

    Raises:
        ImageError: if the file is not a valid image, or has more than `max_pixels` pixels.
    """
    return EncodedImage(path.read_bytes(), max_pixels).decode_resized(spec)


def read_calibration_images(
    directory: Path, spec: InputSpec, report: Callable[[str], None], *, max_pixels: int
) -> list[NDArray[Any]]:
    """Return a seeded sample of at most `MAX_CALIBRATION_IMAGES` images under `directory`, as RGB uint8 [H, W, 3].

    Args:
        report: receives status lines, including the files that are skipped.
        max_pixels: a larger image is skipped.
    """
    report(f"Reading images from {directory}")
    image_paths, skipped_paths = scan_directory(directory)
    if skipped_paths:
        report(
            f"Skipping {len(skipped_paths)} overlays or files without an image extension, such as {skipped_paths[0]}"
        )
    image_paths = [path for path in image_paths if path.is_file()]
    random.Random(0).shuffle(image_paths)
    images: list[NDArray[Any]] = []
    for path in image_paths:
        try:
            images.append(read_image(path, spec, max_pixels=max_pixels)[0])
        except ImageError as error:
            report(f"Skipping {path}: {error}")
        if len(images) == MAX_CALIBRATION_IMAGES:
            break
    if not images:
        raise DeformserveError(f"{directory} contains no readable image")
    return images
