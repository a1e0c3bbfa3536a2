"""Pads resized images into a detector's two inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deformserve.models.spec import InputSpec


def compute_batch_padded_size(images: Sequence[NDArray[Any]], spec: InputSpec) -> tuple[int, int]:
    """Return the smallest input width and height for the resized `images`."""
    height, width = (max(image.shape[axis] for image in images) for axis in (0, 1))
    return spec.compute_padded_size(width, height)


def write_padded_batch(images: Sequence[NDArray[Any]], pixels: NDArray[Any], sizes: NDArray[Any]) -> None:
    """Write `images` [h, w, 3] to the top left of `pixels` [N, H, W, 3], and their (h, w) to `sizes` [N, 2].

    The padding is not written, because a detector masks it.
    """
    for index, image in enumerate(images):
        sizes[index] = height, width = image.shape[:2]
        pixels[index, :height, :width] = image


def pad_images(
    images: Sequence[NDArray[Any]], padded_size: tuple[int, int], batch_size: int | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return zero-padded pixels [N, H, W, 3] and sizes [N, 2].

    Args:
        images: RGB uint8 [h, w, 3].
        padded_size: W and H.
        batch_size: N, by default the number of images. Entries after the last image are black images of 1 x 1 pixels.
    """
    pixels = np.empty((batch_size or len(images), padded_size[1], padded_size[0], 3), np.uint8)
    # Only the padding is cleared, which halves the bytes written.
    pixels[len(images) :] = 0
    for index, image in enumerate(images):
        height, width = image.shape[:2]
        pixels[index, height:] = pixels[index, :height, width:] = 0
    sizes = np.ones((len(pixels), 2), np.int64)
    write_padded_batch(images, pixels, sizes)
    return pixels, sizes
