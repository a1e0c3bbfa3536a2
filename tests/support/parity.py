"""Compares a runtime's outputs with those of an eager detector."""

import numpy as np

from deformserve.export.parity import TOLERANCES, compute_output_errors
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.pytorch import TorchRuntime
from tests.support.images import make_image
from tests.support.tiny import SPEC


def make_resized_images(image_count):
    """Return up to 7 RGB arrays that differ in content and size, but have the same padded size."""
    return [np.asarray(make_image(seed, (128 - seed, 65 + 5 * seed))) for seed in range(image_count)]


def run_images(runtime, images):
    """Run `images` as one batch, and return every output for each image."""
    return runtime.submit(create_batch(images, SPEC.input))()


def run_eager(detector, images):
    return run_images(TorchRuntime(detector, detector.output_schema), images)


def assert_parity(expected, actual, precision, schema):
    errors = compute_output_errors(expected, actual, TOLERANCES[precision], schema)
    violations = {name: (error, limit) for name, (error, limit) in errors.items() if error > limit}
    assert not violations, f"outputs over their limits, as (error, limit): {violations}"
