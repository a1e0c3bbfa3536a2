"""Spatial pyramid pooling, of whole feature maps and of windows, against its oracles."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deformserve.models import ops
from deformserve.models.ops import pyramid, windows
from tests.support import oracles
from tests.support.operators import (
    TORCH_BACKENDS,
    generate_pairs,
    make_boxes,
    parametrize_backends,
    run_box_function,
    run_operator,
)

pytestmark = pytest.mark.gpu


@parametrize_backends(TORCH_BACKENDS)
@pytest.mark.parametrize(("size", "levels"), [((13, 7), [6, 3, 2, 1]), ((8, 8), [4, 2, 1]), ((1, 3), [2, 5])])
def test_spatial_pyramid_pool_matches_oracle(backend, dtype, size, levels):
    features = (torch.randn(3, 12, *size) - 3).to(dtype)
    actual = run_operator(backend, pyramid, ops.spatial_pyramid_pool, features, levels)
    assert torch.equal(actual.double(), oracles.spatial_pyramid_pool(features, levels))


@settings(max_examples=100)
@given(generate_pairs(1, 31), st.lists(st.integers(1, 8), min_size=1, max_size=4))
def test_spatial_pyramid_pool_matches_oracle_at_any_size(size, levels):
    features = torch.randn(2, 3, *size)
    actual = ops.spatial_pyramid_pool(features, levels)
    assert torch.equal(actual.double(), oracles.spatial_pyramid_pool(features, levels))


def test_spatial_pyramid_pool_matches_oracle_across_several_chunks():
    features = torch.randn(70, 256, 13, 11)
    actual = ops.spatial_pyramid_pool(features, [4, 1])
    assert torch.equal(actual.double(), oracles.spatial_pyramid_pool(features, [4, 1]))


def test_spatial_pyramid_pool_gradients_match_finite_differences():
    features = torch.randn(2, 2, 5, 7).double().requires_grad_()
    assert torch.autograd.gradcheck(ops.spatial_pyramid_pool, (features, [3, 2, 1]), fast_mode=True)


@parametrize_backends([*TORCH_BACKENDS, ("onnx", torch.float32)])
@pytest.mark.parametrize("levels", [[6, 3, 2, 1], [2, 5]])
def test_pool_windows_matches_oracle(backend, dtype, levels):
    features, boxes = (torch.randn(3, 4, 23, 29) - 3).to(dtype), make_boxes(max_size=130)

    def pool_boxes(features, boxes):
        return ops.pool_windows(features, ops.map_windows(boxes, 4, features), levels)

    actual = run_box_function(backend, pool_boxes, features, boxes)
    assert torch.equal(actual.double(), oracles.pool_windows(features, boxes, 4, levels))


def test_pool_windows_gradients_match_finite_differences():
    boxes, features = make_boxes().double() + 0.3, torch.randn(3, 2, 24, 28, dtype=torch.float64, requires_grad=True)
    arguments = features, ops.map_windows(boxes, 4, features), [3, 2, 1]
    assert torch.autograd.gradcheck(ops.pool_windows, arguments, fast_mode=True)


@given(st.integers(0, 99))
def test_map_windows_inverts_map_cells_to_pixels(seed):
    torch.manual_seed(seed)
    features = torch.zeros(3, 1, 23, 29)
    expected = ops.map_windows(make_boxes(), 4, features)
    assert torch.equal(ops.map_windows(windows.map_cells_to_pixels(expected, 4), 4, features), expected)
