"""The parity check's reference cases: synthetic inputs, with the eager fp32 model's outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deformserve.export.runtime.batch import Batch, Outputs
from deformserve.models.preprocessing.padding import compute_batch_padded_size
from deformserve.models.spec import InputSpec

_IMAGE_KEY = "image"


class ReferenceCase(NamedTuple):
    batch: Batch
    expected: list[Outputs]
    """For each image of `batch`."""


def create_batch(images: Sequence[NDArray[Any]], spec: InputSpec) -> Batch:
    """Return a batch that requests every output, from RGB uint8 `images` [height, width, 3] that are resized."""
    padded_size = compute_batch_padded_size(images, spec)
    return Batch(images, padded_size, needs_sampling_outputs=[True] * len(images), needs_parity_outputs=True)


def _generate_synthetic_image(rng: np.random.Generator, width: int, height: int) -> NDArray[np.uint8]:
    """Generate an RGB image [height, width, 3] from 60 random shaded ellipses and Gaussian noise.

    It has structure at every scale, so that it activates every layer.
    """
    y, x = np.ogrid[:height, :width]
    image = np.zeros((height, width, 3)) + rng.uniform(60, 200, 3)
    for radius in np.geomspace(0.5, 0.02, 60) * max(width, height):
        normalized_x = (x - rng.uniform(0, width)) / (radius * rng.uniform(0.4, 1))
        normalized_y = (y - rng.uniform(0, height)) / (radius * rng.uniform(0.4, 1))
        is_inside = normalized_x**2 + normalized_y**2 < 1
        color = rng.uniform(40, 215) + rng.normal(0, 25, 3)
        image[is_inside] = color + 35 * (normalized_x + normalized_y)[is_inside, None]
    return (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)


def generate_synthetic_batches(spec: InputSpec) -> list[Batch]:
    """Return a batch of one full-size image, and a batch of three small images of unequal sizes.

    Neither has the shape of the example inputs that the exporters trace.
    """
    rng, multiple = np.random.default_rng(0), max(spec.pad_to, 32)
    small_images = [
        _generate_synthetic_image(rng, 6 * multiple + remainder, 7 * multiple - remainder)
        for remainder in (1, multiple // 3, multiple - 1)
    ]
    full_size_image = _generate_synthetic_image(rng, *spec.compute_largest_resize(3, 2).resized_size)
    return [create_batch([full_size_image], spec), create_batch(small_images, spec)]


def save_reference_cases(cases: Sequence[ReferenceCase], path: Path) -> None:
    """Write `cases` to an .npz file, with keys `<case index>/<image index>/<output name or "image">`."""
    arrays: dict[str, Any] = {
        f"{case_index}/{image_index}/{name}": array
        for case_index, (batch, expected) in enumerate(cases)
        for image_index, (image, outputs) in enumerate(zip(batch.images, expected, strict=True))
        for name, array in {_IMAGE_KEY: image, **outputs}.items()
    }
    np.savez(path, **arrays)


def load_reference_cases(path: Path, spec: InputSpec) -> list[ReferenceCase]:
    """Read the file that `save_reference_cases` wrote."""
    arrays_by_case: dict[str, dict[str, Outputs]] = {}
    with np.load(path) as arrays:
        for key, array in arrays.items():
            case_index, image_index, name = key.split("/")
            arrays_by_case.setdefault(case_index, {}).setdefault(image_index, {})[name] = array
    cases = []
    for arrays_by_image in arrays_by_case.values():
        expected = list(arrays_by_image.values())
        images = [outputs.pop(_IMAGE_KEY) for outputs in expected]
        cases.append(ReferenceCase(create_batch(images, spec), expected))
    return cases
