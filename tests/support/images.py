"""Synthetic test images, and the location of the external test data."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

SHARED_DIRECTORY = Path(__file__).resolve().parents[3] / "shared"
requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="the external test data directory ../shared is absent"
)

_INVERSE_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def make_image(seed=0, size=(160, 120)):
    """Return a smooth RGB image: a 6 x 5 grid of random colors from `seed`, upsampled to `size`."""
    color_grid = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(color_grid).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def make_encoded_image(seed=0, size=(160, 120)):
    return encode_image(make_image(seed, size))


def decode_image(data):
    return Image.open(io.BytesIO(data))


def compute_mean_error(actual, expected):
    """Return the mean absolute difference between two images of the same size, in 8-bit RGB levels."""
    assert actual.size == expected.size
    return np.abs(np.asarray(actual.convert("RGB"), float) - np.asarray(expected.convert("RGB"), float)).mean()


def encode_with_orientation(image, orientation, image_format="PNG", **options):
    """Return a file with the EXIF tag `orientation`, whose pixels equal `image` after the tag is applied."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored_image = image.transpose(_INVERSE_EXIF_TRANSPOSES[orientation]) if orientation > 1 else image
    return encode_image(stored_image, image_format, exif=exif, **options)
