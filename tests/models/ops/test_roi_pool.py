"""RoI pooling on each backend, against its oracles and torchvision."""

from functools import partial

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models import ops
from tests.support import oracles
from tests.support.operators import TORCH_BACKENDS, assert_close, make_boxes, parametrize_backends, run_box_function

pytestmark = pytest.mark.gpu
BACKENDS = [*TORCH_BACKENDS, ("onnx", torch.float32)]


@parametrize_backends(BACKENDS)
@pytest.mark.parametrize(
    ("channels", "size", "sampling_ratio", "convention"),
    [(16, 4, 2, "aligned"), (6, 3, 3, "unaligned"), (24, 1, 1, "aligned"), (4, 3, 0, "aligned"), (4, 3, 4, "authors")],
)
def test_deform_roi_pool_with_modulation_matches_oracle(backend, dtype, channels, size, sampling_ratio, convention):
    features, boxes = torch.randn(3, channels, 11, 13).to(dtype), make_boxes()
    offsets, mask = 3 * torch.randn(3, 5, size, size, 2), torch.rand(3, 5, size, size).to(dtype)
    if sampling_ratio == 0:
        # This box has bins of an integer size, which are stabilized. A separate test covers that.
        boxes[1, 0] += torch.tensor([0, 0, 1, 1])
    offsets[1, 0] = 0

    def pool_rois(module, features, boxes, offsets, mask):
        return module.deform_roi_pool(features, boxes, offsets, size, 1 / 8, sampling_ratio, 0.1, mask, convention)

    tensors = features, boxes, offsets, mask
    assert_close(run_box_function(backend, partial(pool_rois, ops), *tensors), pool_rois(oracles, *tensors))


@parametrize_backends(BACKENDS)
@pytest.mark.parametrize(
    ("groups", "group_channels", "convention"), [(3, 1, "authors"), (1, 16, "authors"), (2, 2, "aligned")]
)
def test_deform_ps_roi_pool_matches_oracle(backend, dtype, groups, group_channels, convention):
    def pool_rois(module, *tensors):
        return module.deform_ps_roi_pool(*tensors, 3, 1 / 8, 4, 0.1, convention)

    features = torch.randn(3, 9 * groups * group_channels, 11, 13).to(dtype)
    tensors = features, make_boxes(), 3 * torch.randn(3, 5, groups, 3, 3, 2)
    assert_close(run_box_function(backend, partial(pool_rois, ops), *tensors), pool_rois(oracles, *tensors))


@parametrize_backends(BACKENDS)
@pytest.mark.parametrize("finest_scale", [12, 500], ids=["every level", "one level"])
def test_multilevel_roi_align_matches_oracle(backend, dtype, finest_scale):
    feature_maps = [torch.randn(3, 4, 24 >> level, 28 >> level).to(dtype) for level in range(3)]
    boxes = make_boxes(max_size=90)
    boxes[1, 0] += torch.tensor([0, 0, 1, 1])
    levels = {oracles.assign_pyramid_level(box, finest_scale, 3) for box in boxes.flatten(0, 1).tolist()}
    assert levels == ({0, 1, 2} if finest_scale == 12 else {0})

    def pool_rois(module, boxes, *feature_maps):
        return module.multilevel_roi_align(list(feature_maps), boxes, [1 / 4, 1 / 8, 1 / 16], 2, 0, finest_scale)

    tensors = boxes, *feature_maps
    assert_close(run_box_function(backend, partial(pool_rois, ops), *tensors), pool_rois(oracles, *tensors))


@pytest.mark.parametrize("backend", ["cpu", "triton", "onnx"])
def test_deform_roi_pool_samples_bins_of_integer_size_as_roi_align_does(backend):
    corners = torch.randint(0, 400, (3, 5, 2)) / 4
    features, boxes = torch.randn(3, 2, 60, 70), torch.cat([corners, corners + 28 * torch.randint(1, 5, (3, 5, 2))], 2)
    actual = run_box_function(
        backend, lambda *tensors: ops.deform_roi_pool(*tensors, None, 7, 1 / 4, 0), features, boxes
    )
    # Stabilizing the bin size moves a sample by 2e-4 cells. One extra sample would change a mean by about 0.1.
    assert (actual - torchvision.ops.roi_align(features, list(boxes), 7, 1 / 4, 0, True)).abs().max() < 2e-3


@given(st.integers(1, 7), st.integers(0, 5), st.booleans(), st.integers(0, 99))
def test_deform_roi_pool_without_offsets_matches_torchvision_roi_align(size, sampling_ratio, aligned, seed):
    torch.manual_seed(seed)
    features, boxes = torch.randn(3, 3, 11, 13)[::2], make_boxes()[::2]
    convention = "aligned" if aligned else "unaligned"
    actual = ops.deform_roi_pool(features, boxes, None, size, 1 / 8, sampling_ratio, convention=convention)
    expected = torchvision.ops.roi_align(features, list(boxes), size, 1 / 8, sampling_ratio, aligned)
    if sampling_ratio == 0:
        assert (actual - expected).abs().max() < 1e-3
    else:
        assert torch.allclose(actual, expected, atol=2e-5)


def test_deform_ps_roi_pool_without_offsets_matches_torchvision_ps_roi_align():
    features, boxes = torch.randn(3, 4, 3, 3, 11, 13), make_boxes()
    actual = ops.deform_ps_roi_pool(
        features.permute(0, 2, 3, 1, 4, 5).flatten(1, 3), boxes, None, 3, 1 / 8, 2, 0, "aligned"
    )
    assert_close(actual, torchvision.ops.ps_roi_align(features.flatten(1, 3), list(boxes), 3, 1 / 8, 2))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("sampling_ratio", [2, 4])
def test_deform_roi_pool_confines_a_nan_or_huge_offset_to_its_bin(backend, sampling_ratio):
    offsets = torch.zeros(3, 5, 2, 2, 2)
    offsets[1, 2, 0, 1], offsets[2, 2, 1, 1] = torch.nan, 1e30
    pool_rois = partial(ops.deform_roi_pool, size=2, spatial_scale=1 / 8, samples=sampling_ratio)
    pooled = run_box_function(backend, pool_rois, torch.randn(3, 4, 11, 13), make_boxes(), offsets)
    assert pooled.isnan().any(1).nonzero().tolist() == [[7, 0, 1]]


def test_roi_pooling_gradients_match_finite_differences():
    def make_leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def pool_levels(*feature_maps):
        return ops.multilevel_roi_align(list(feature_maps), boxes, [1 / 4, 1 / 8, 1 / 16], 2, 0, 20)

    check_gradients, boxes = partial(torch.autograd.gradcheck, fast_mode=True), make_boxes().double() + 0.3
    for sampling_ratio, convention in ((2, "aligned"), (0, "aligned"), (4, "authors")):
        constants = 2, 1 / 8, sampling_ratio, 0.1
        assert check_gradients(
            ops.deform_roi_pool,
            (make_leaf(3, 2, 11, 13), boxes, make_leaf(3, 5, 2, 2, 2), *constants, make_leaf(3, 5, 2, 2), convention),
        )
        assert check_gradients(
            ops.deform_ps_roi_pool,
            (make_leaf(3, 24, 11, 13), boxes, make_leaf(3, 5, 3, 2, 2, 2), *constants, convention),
        )
    assert check_gradients(pool_levels, [make_leaf(3, 2, 24 >> level, 28 >> level) for level in range(3)])
