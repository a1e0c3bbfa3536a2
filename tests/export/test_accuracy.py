"""The estimate of a precision's AP loss, and the simulation of fp16 and bf16."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deformserve.export.accuracy.ap_loss import ApLossEstimator
from deformserve.export.accuracy.check import MAX_AP_LOSS
from deformserve.export.accuracy.rounding import simulate_precision
from deformserve.models.precision import set_precision
from tests.support.parity import make_resized_images, run_eager
from tests.support.tiny import SPEC, build_tiny_detector

IMAGE_COUNT, OBJECT_COUNT = 60, 4
# Each image's value is its index, which survives rescaling.
IMAGES = [np.full((100, 120, 3), index, np.uint8) for index in range(IMAGE_COUNT)]


class NoisyDetector:
    """A runtime that finds four fixed objects, each with a box error that depends on the image and its size."""

    def __init__(self, box_std=0.01, edit_outputs=lambda outputs: None):
        self.box_std, self.edit_outputs = box_std, edit_outputs

    def submit(self, batch):
        (image,) = batch.images
        height, width, _ = image.shape
        rng = np.random.default_rng([image[0, 0, 0], width])
        corners = np.array([[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]])
        boxes = np.hstack([corners, corners + 0.4]) + rng.normal(0, self.box_std, (OBJECT_COUNT, 4))
        outputs = {
            "boxes": boxes * [width, height, width, height],
            "scores": rng.uniform(0.5, 1, OBJECT_COUNT),
            "labels": np.array([0, 1, 2, 0]),
            "counts": np.array(OBJECT_COUNT),
        }
        self.edit_outputs(outputs)
        return lambda: [outputs]


@pytest.fixture(scope="module")
def estimator():
    return ApLossEstimator(NoisyDetector(), IMAGES, SPEC)


def test_estimate_is_zero_for_fp32_and_counts_the_labels(estimator):
    assert estimator.estimate_loss(NoisyDetector()) == 0
    assert estimator.object_count == IMAGE_COUNT * OBJECT_COUNT


def shift_boxes(pixels):
    def edit_outputs(outputs):
        outputs["boxes"] += pixels

    return edit_outputs


def test_estimate_grows_with_the_error_of_the_precision(estimator):
    losses = [estimator.estimate_loss(NoisyDetector(edit_outputs=shift_boxes(pixels))) for pixels in (0.1, 1, 3, 8)]
    assert losses[0] < MAX_AP_LOSS < losses[1] < losses[2] < losses[3]


def test_estimate_of_one_error_is_lower_for_a_model_with_larger_errors_of_its_own():
    precise_loss, noisy_loss = (
        ApLossEstimator(NoisyDetector(box_std), IMAGES, SPEC).estimate_loss(NoisyDetector(box_std, shift_boxes(1)))
        for box_std in (0, 0.03)
    )
    assert noisy_loss < MAX_AP_LOSS < precise_loss <= 100


def test_estimator_counts_no_objects_if_fp32_detects_none():
    assert ApLossEstimator(NoisyDetector(), IMAGES, replace(SPEC, threshold=1)).object_count == 0


@given(st.sampled_from(["boxes", "scores", "labels", "counts"]), st.integers(0, OBJECT_COUNT - 1))
def test_estimate_exceeds_the_limit_if_one_detection_in_four_is_lost(estimator, name, index):
    def corrupt_detection(outputs):
        if name == "counts":
            outputs[name] -= 1
        else:
            outputs[name][index] = (outputs[name][index] + 1) % 3 if name == "labels" else np.nan

    assert estimator.estimate_loss(NoisyDetector(edit_outputs=corrupt_detection)) > MAX_AP_LOSS


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_simulation_has_about_the_error_of_the_real_precision(tiny_detector, dtype):
    set_precision(real := build_tiny_detector(), dtype)
    images, name = make_resized_images(4), "neck.blocks.2.offsets"
    expected, *others = (
        np.float32([outputs[name] for outputs in run_eager(detector, images)])
        for detector in (tiny_detector, real, simulate_precision(tiny_detector, dtype))
    )
    real_error, simulated_error = (np.abs(offsets - expected).mean() for offsets in others)
    assert 0.5 < simulated_error / real_error < 2


def test_simulation_overflows_where_fp16_would():
    detector = build_tiny_detector()
    detector.backbone.stem.bias += 60_000
    for dtype, is_finite in ((torch.float16, False), (torch.bfloat16, True)):
        features = simulate_precision(detector, dtype).backbone(torch.zeros(1, 3, 32, 32), {})[-1]
        assert features.isfinite().all() == is_finite
