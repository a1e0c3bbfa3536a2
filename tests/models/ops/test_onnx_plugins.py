"""Each operator's ONNX lowering against its oracle, at sizes other than those of the export."""

import onnx
import onnx.inliner
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deformserve.export.runtime.onnx_overloads import select_cpu_overloads
from deformserve.models import ops
from tests.support import oracles
from tests.support.operators import (
    CONV_CASES,
    assert_close,
    export_function,
    export_to_onnx,
    generate_pairs,
    make_boxes,
    make_conv_arguments,
)


@pytest.mark.parametrize("case", ["v1", "out of bounds", "asymmetric", "groups"])
def test_onnx_deform_conv2d_matches_oracle(case):
    example_arguments = make_conv_arguments(**CONV_CASES[case])
    arguments = make_conv_arguments(**CONV_CASES[case] | {"size": (13, 5)})
    tensor_indices = [0, 1, 2, 3] if arguments[7] is None else [0, 1, 2, 3, 7]
    run_onnx = export_to_onnx(
        lambda *tensors: ops.deform_conv2d(*tensors[:4], *arguments[4:7], *tensors[4:]),
        [example_arguments[index] for index in tensor_indices],
        [[] if index in (2, 3) else [2, 3] for index in tensor_indices],
    )
    assert_close(run_onnx(*(arguments[index] for index in tensor_indices)), oracles.deform_conv2d(*arguments))


@pytest.mark.parametrize("levels", [[6, 3, 2, 1], [2, 5]])
def test_onnx_spatial_pyramid_pool_matches_oracle_at_prime_sizes(levels):
    run_onnx = export_to_onnx(
        lambda features: ops.spatial_pyramid_pool(features, levels), [torch.randn(2, 3, 12, 18)], [[0, 2, 3]]
    )
    for shape in [(1, 3, 13, 7), (3, 3, 1, 2), (2, 3, 31, 37), (2, 3, 12, 18)]:
        features = torch.randn(shape) - 3
        assert torch.equal(run_onnx(features).double(), oracles.spatial_pyramid_pool(features, levels))


@pytest.mark.parametrize("levels", [[6, 3, 2, 1], [1]])
def test_onnx_pool_windows_matches_oracle_for_bins_smaller_and_larger_than_its_tables(levels):
    def pool_boxes(features, boxes):
        return ops.pool_windows(features, ops.map_windows(boxes, 4, features), levels)

    run_onnx = export_to_onnx(pool_boxes, [torch.randn(2, 3, 12, 18), torch.rand(2, 5, 4)], [[0, 2, 3], [0, 1]])
    for batch_size, height, width in [(1, 1, 1), (3, 2, 7), (2, 17, 16), (2, 131, 107)]:
        features = torch.randn(batch_size, 3, height, width) - 3
        corners = (torch.rand(batch_size, 20, 2, 2) * torch.tensor([4 * width, 4 * height])).sort(2).values
        boxes = corners.flatten(2)
        boxes[:, 0] = torch.tensor([-8, -8, 4 * width, 4 * height])
        assert torch.equal(run_onnx(features, boxes).double(), oracles.pool_windows(features, boxes, 4, levels))


@pytest.mark.parametrize(
    ("level_count", "sampling_ratio", "is_dcn_v1", "groups", "channels"),
    [(3, 0, False, 0, 3), (2, 3, False, 0, 3), (1, 2, False, 1, 6 * 16), (1, 0, False, 2, 6 * 4)],
)
def test_onnx_roi_pooling_matches_torch_for_arbitrary_bins(level_count, sampling_ratio, is_dcn_v1, groups, channels):
    def make_inputs(batch_size, roi_count, height, width):
        corners = torch.rand(batch_size, roi_count, 2, 3, 2) * 4 * torch.tensor([width + 8, height + 8]) - 24
        sizes = torch.rand_like(corners) * torch.rand(batch_size, roi_count, 1, 1, 1) * 60
        if sampling_ratio == 0:
            sizes[0, 0, 0] = torch.tensor([[0, 30], [-40, 30], [-40, -40]])
        feature_maps = [torch.randn(batch_size, channels, height + level, width) for level in range(level_count)]
        return torch.cat([corners, corners + sizes], 4), torch.randint(level_count, corners.shape[:2]), *feature_maps

    def pool_bins(bins, levels, *feature_maps):
        scales = [1 / (4 << level) for level in range(level_count)]
        return ops.pool_multilevel_bins(list(feature_maps), bins, levels, scales, sampling_ratio, is_dcn_v1, groups)

    run_onnx = export_to_onnx(pool_bins, make_inputs(2, 4, 5, 7), [[0, 1], [0, 1], *[[0, 2, 3]] * level_count])

    @settings(max_examples=20)
    @given(st.integers(1, 3), st.sampled_from([2, 6]), generate_pairs(1, 23), st.integers(0, 99))
    def check_inputs(batch_size, roi_count, map_size, seed):
        torch.manual_seed(seed)
        bins, levels, *feature_maps = make_inputs(batch_size, roi_count, *map_size)
        expected = pool_bins(bins.double(), levels, *(features.double() for features in feature_maps))
        assert_close(run_onnx(bins, levels, *feature_maps), expected)

    check_inputs()


def test_select_cpu_overloads_replaces_roi_align_with_a_scan():
    model = export_function(
        lambda *tensors: ops.deform_roi_pool(*tensors, None, 2), [torch.randn(3, 2, 5, 5), make_boxes()], [[], []]
    )
    for proto, expected in (
        (model, "RoiAlign"),
        (onnx.load_from_string(select_cpu_overloads(model.SerializeToString())), "Scan"),
    ):
        op_types = {node.op_type for node in onnx.inliner.inline_local_functions(proto).graph.node}
        assert op_types & {"RoiAlign", "Scan"} == {expected}
