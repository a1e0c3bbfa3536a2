"""NMS on each backend, against its oracle and torchvision."""

from functools import partial
from itertools import product

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models import ops
from tests.support import oracles
from tests.support.operators import assert_close, make_boxes, run_box_function

pytestmark = pytest.mark.gpu


def make_candidates(box_count, group_count):
    """Return overlapping integer boxes, scores with ties and padding, and groups. The last image has only padding."""
    corners = torch.randint(0, 30, (3, box_count, 2))
    boxes = torch.cat([corners, corners + torch.randint(0, 25, (3, box_count, 2))], 2).float()
    scores = (torch.randn(3, box_count) * 20).round().where(torch.rand(3, box_count) > 0.1, -torch.inf)
    scores[2] = -torch.inf
    return boxes, scores, torch.randint(group_count, (3, box_count))


@pytest.mark.parametrize("backend", ["cpu", "triton", "onnx"])
@pytest.mark.parametrize(("box_count", "group_count", "max_detections"), [(600, 3, 500), (600, 1, 70), (7, 2, 10)])
def test_nms_matches_oracle(backend, box_count, group_count, max_detections):
    tensors = make_candidates(box_count, group_count)
    actual = run_box_function(backend, partial(ops.nms, overlap=0.4142, keep=max_detections), *tensors)
    assert torch.equal(actual, oracles.nms(*tensors, 0.4142, max_detections))


@pytest.mark.parametrize("backend", ["cpu", "triton", "onnx"])
def test_nms_returns_only_padding_without_candidates(backend):
    boxes, scores, groups = make_candidates(9, 2)
    actual = run_box_function(backend, partial(ops.nms, overlap=0.5, keep=4), boxes, scores - torch.inf, groups)
    assert actual.eq(-1).all()


@given(st.integers(1, 900), st.floats(0.05, 0.95), st.integers(0, 99))
def test_nms_matches_torchvision(box_count, iou_threshold, seed):
    torch.manual_seed(seed)
    boxes, scores, groups = make_boxes(box_count, 60), torch.rand(3, box_count), torch.randint(2, (3, box_count))
    actual = ops.nms(boxes, scores, groups, iou_threshold, box_count)[2]
    expected = torchvision.ops.batched_nms(boxes[2].double(), scores[2].double(), groups[2], iou_threshold)
    assert torch.equal(actual[actual >= 0], expected)


@pytest.mark.parametrize(("backend", "method"), [("cpu", "naive"), *product(["cpu", "onnx"], ["linear", "gaussian"])])
def test_soft_nms_matches_oracle(backend, method):
    boxes, scores, groups = make_candidates(40, 2)
    scores = torch.rand_like(scores).where(scores.isfinite(), scores)
    options = {"iou_threshold": 0.2142, "max_detections": 15, "method": method, "sigma": 0.4}
    actual = run_box_function(backend, partial(ops.soft_nms, **options), boxes, scores, groups)
    assert (actual >= 0).sum(1).tolist() == [15, 15, 0]
    assert_close(actual, oracles.soft_nms(boxes, scores, groups, **options))
