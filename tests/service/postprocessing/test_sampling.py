"""The reported sampling points and bins are those that the operators read."""

from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models.geometry import DeformableLayer, KernelGeometry, ReceptiveField, ResizeTransform
from deformserve.models.ops import deform_conv2d, spatial_pyramid_pool
from deformserve.models.outputs import (
    BOXES,
    COUNTS,
    LABELS,
    LEVELS,
    REGULAR_BINS,
    SCORES,
    SHIFTED_BINS,
    build_output_schema,
)
from deformserve.service.postprocessing.results import build_result
from deformserve.service.schemas.params import DetectParams
from tests.support.image_outputs import compute_image_outputs
from tests.support.images import make_image
from tests.support.tiny import SPEC, build_tiny_detector

# One input pixel is 4 image pixels, so a cell at stride 8 is 32.
TRANSFORM = SPEC.input.compute_resize(512, 384)
CELL_SIZE = 32


def build_result_with_offsets(outputs, schema, transform=TRANSFORM, **params):
    manifest = SimpleNamespace(spec=SPEC, output_schema=schema)
    return build_result(None, outputs, transform, manifest, DetectParams(threshold=0, offsets=True, **params))


def trace_box(detector, box=(40, 24, 88, 72), **params):
    """Return the detector's outputs, and the sampling of `box`. The default box is centered on cell (8, 6)."""
    pixels = np.asarray(make_image(size=TRANSFORM.resized_size))
    outputs = compute_image_outputs(detector, pixels, TRANSFORM.padded_size)
    outputs[BOXES.name][0], outputs[SCORES.name][0] = box, 1
    return outputs, build_result_with_offsets(outputs, detector.output_schema, **params).detections[0].sampling


def make_detection_outputs(centers):
    """Return the detection outputs for a zero-area box at each of `centers`."""
    return {
        BOXES.name: np.tile(np.array(centers, np.float32), 2),
        SCORES.name: np.ones(len(centers)),
        LABELS.name: np.zeros(len(centers), int),
        COUNTS.name: np.array(len(centers)),
    }


@pytest.fixture
def zero_offset_detector():
    detector = build_tiny_detector()
    for layer in (detector.roi_head.offset, *(block.offset for block in detector.neck.blocks)):
        layer.weight.zero_()
        layer.bias.zero_()
    return detector


def make_regular_grid(x, y):
    return [(x + CELL_SIZE * column, y + CELL_SIZE * row) for row in (-1, 0, 1) for column in (-1, 0, 1)]


def test_trace_equals_regular_grid_with_zero_offsets(zero_offset_detector):
    _, sampling = trace_box(zero_offset_detector)
    last_layer, previous_layer = sampling.layers
    assert sampling.unit == (8 * CELL_SIZE, 6 * CELL_SIZE)
    assert (last_layer.name, previous_layer.name, last_layer.stride) == ("neck.blocks.2", "neck.blocks.1", 8)
    assert last_layer.points == last_layer.regular == make_regular_grid(*sampling.unit)
    expected_points = [point for parent in last_layer.points for point in make_regular_grid(*parent)]
    assert previous_layer.points == previous_layer.regular == expected_points
    assert (last_layer.effective_dilation, previous_layer.effective_dilation) == (1, 1)
    assert previous_layer.weights == [0.5] * 81
    assert sampling.bins.shifted == sampling.bins.regular


def test_trace_reports_offset_tap_at_the_pixel_that_the_operator_reads(zero_offset_detector):
    tap, (dy, dx) = 5, (-2.25, 1.5)
    zero_offset_detector.neck.blocks[2].offset.bias[2 * tap : 2 * tap + 2] = torch.tensor([dy, dx])
    outputs, sampling = trace_box(zero_offset_detector)

    # Each input cell contains its own image coordinates, and the filter selects one tap.
    offsets = torch.from_numpy(outputs["neck.blocks.2.offsets"])[None]
    y, x = torch.meshgrid(*(CELL_SIZE * torch.arange(float(length)) for length in offsets.shape[2:]), indexing="ij")
    weight = torch.zeros(2, 2, 9)
    weight[:, :, tap] = torch.eye(2)
    sampled_point = deform_conv2d(torch.stack([x, y])[None], offsets, weight.view(2, 2, 3, 3), padding=1)[0, :, 6, 8]

    last_layer, previous_layer = sampling.layers
    assert last_layer.points[tap] == tuple(sampled_point.tolist()) == ((9 + dx) * CELL_SIZE, (6 + dy) * CELL_SIZE)
    assert last_layer.points[:tap] == last_layer.regular[:tap]
    assert last_layer.effective_dilation > 1
    assert previous_layer.points[9 * tap : 9 * tap + 9] == make_regular_grid(11 * CELL_SIZE, 4 * CELL_SIZE)


def test_trace_reads_offsets_and_modulation_at_the_start_cell():
    outputs, sampling = trace_box(build_tiny_detector())
    offsets = (np.array(sampling.layers[0].points) - sampling.layers[0].regular) / CELL_SIZE
    np.testing.assert_allclose(offsets[:, ::-1].ravel(), outputs["neck.blocks.2.offsets"][:, 6, 8], atol=1e-3)
    np.testing.assert_allclose(sampling.layers[0].weights, outputs["neck.blocks.2.masks"][:, 6, 8], atol=1e-3)


def test_trace_gives_zero_weight_to_descendants_of_out_of_bounds_points(zero_offset_detector):
    _, sampling = trace_box(zero_offset_detector, box=(0, 0, 2, 2))
    valid_mask = [min(point) >= 0 for point in sampling.layers[0].points]
    assert sampling.layers[1].weights == [0.5 * is_valid for is_valid in valid_mask for _ in range(9)]


def test_shifted_bins_include_their_offsets(zero_offset_detector):
    zero_offset_detector.roi_head.offset.bias[2:4] = torch.tensor([1.0, -2.0])
    _, sampling = trace_box(zero_offset_detector)
    regular, shifted = np.array(sampling.bins.regular), np.array(sampling.bins.shifted)
    expected = np.zeros((64, 4))
    expected[1] = np.tile(0.1 * np.array([1, -2]) * (regular[-1, 2:] - regular[0, :2]), 2)
    np.testing.assert_allclose(shifted - regular, expected, atol=0.02)


def test_trace_at_depth_3_has_729_points_and_extends_shorter_traces():
    outputs, full_trace = trace_box(detector := build_tiny_detector(), depth=3)
    assert [(len(layer.points), layer.stride) for layer in full_trace.layers] == [(9, 8), (81, 8), (729, 16)]
    assert trace_box(detector, depth=1)[1].layers == full_trace.layers[:1]
    pixel = 8 * CELL_SIZE + 9, 6 * CELL_SIZE - 9
    (pixel_trace,) = build_result_with_offsets(outputs, detector.output_schema, depth=3, pixels=(pixel,)).pixels
    assert (pixel_trace.unit, pixel_trace.layers, pixel_trace.bins) == (full_trace.unit, full_trace.layers, None)
    _, partial_trace = trace_box(detector, depth=3, layer="neck.blocks.1")
    assert [layer.name for layer in partial_trace.layers] == ["neck.blocks.1", "neck.blocks.0"]


@given(
    stride=st.integers(1, 2),
    dilation=st.integers(1, 3),
    groups=st.sampled_from([1, 4]),
    modulated=st.booleans(),
    seed=st.integers(0, 999),
)
def test_trace_matches_the_operator_for_any_layer_geometry(stride, dilation, groups, modulated, seed):
    rng = np.random.default_rng(seed)
    group, output_side, (column, row) = int(rng.integers(groups)), 24 // stride, rng.integers(8, 14, 2) // stride
    layer = DeformableLayer(
        "a", KernelGeometry(3, stride, dilation, dilation), ReceptiveField(4, 1.5), groups, modulated
    )
    offsets = rng.uniform(-2, 2, (groups * 18, output_side, output_side)).astype(np.float32)
    modulation = rng.uniform(0.2, 1, (groups * 9, output_side, output_side)).astype(np.float32)
    transform = ResizeTransform((300, 170), (96, 90), (96, 96))
    outputs = make_detection_outputs([layer.output_field.map_to_input(np.array([column, row], float))])
    outputs |= {layer.offset_output: offsets} | ({layer.modulation_output: modulation} if modulated else {})
    schema = build_output_schema([layer], uses_nms=False)
    result = build_result_with_offsets(outputs, schema, transform, group=group, dilation=True)
    (actual,) = result.detections[0].sampling.layers

    # Each group's channels contain the cell's x, y and 1. Each output channel selects one tap of one input channel.
    y, x = torch.meshgrid(torch.arange(24.0), torch.arange(24.0), indexing="ij")
    coordinates = torch.stack([x, y, torch.ones(24, 24)] * groups)[None]
    weight = torch.eye(groups * 27).view(-1, groups * 3, 3, 3)
    mask = torch.from_numpy(modulation)[None] if modulated else None
    samples = deform_conv2d(
        coordinates, torch.from_numpy(offsets)[None], weight, None, stride, dilation, dilation, mask
    )
    *weighted_coordinates, expected_weights = samples[0, :, row, column].view(groups, 3, 9)[group].numpy()
    cells = np.stack(weighted_coordinates, 1) / expected_weights[:, None]
    np.testing.assert_allclose(actual.points, (1.5 + 4 * cells) * (300 / 96, 170 / 90), atol=0.01)
    np.testing.assert_allclose(actual.weights, expected_weights, atol=1e-3)

    adjacent_taps = [(tap, tap + 1) for tap in range(9) if tap % 3 < 2] + [(tap, tap + 3) for tap in range(6)]
    spacing = np.mean([np.linalg.norm(cells[first] - cells[second]) for first, second in adjacent_taps])
    dilation_map = result.dilation
    assert actual.effective_dilation == dilation_map.values[row][column] == pytest.approx(spacing, abs=1e-3)
    unit = np.array(dilation_map.origin) + np.array(dilation_map.step) * (column, row)
    np.testing.assert_allclose(unit, result.detections[0].sampling.unit, atol=0.02)
    # The last row is within the image, and one more would be in the padding.
    last_row_y = dilation_map.origin[1] + dilation_map.step[1] * (len(dilation_map.values) - 1)
    assert 0 <= 170 - last_row_y < dilation_map.step[1] + 170 / 90


def test_trace_starts_at_the_layer_of_the_detection_level():
    layers = [
        DeformableLayer(f"c{stage}", KernelGeometry(3, 1, 1), ReceptiveField(2**stage), modulated=False)
        for stage in (3, 4, 5)
    ]
    outputs = make_detection_outputs([(60, 60)] * 4) | {LEVELS.name: np.array([3, 0, 2, 1])}
    for layer in layers:
        output_side = 128 // layer.input_field.stride
        outputs[layer.offset_output] = np.zeros((18, output_side, output_side))
    schema = build_output_schema(layers, uses_nms=True, trace_starts=(0, 0, 1, 2))

    def list_traced_layers(**params):
        detections = build_result_with_offsets(outputs, schema, **params).detections
        samplings = [detection.sampling for detection in detections if detection.sampling]
        return [(sampling.level, *(layer.name for layer in sampling.layers)) for sampling in samplings]

    assert list_traced_layers() == [(3, "c5", "c4"), (0, "c3"), (2, "c4", "c3"), (1, "c3")]
    assert list_traced_layers(layer="c4", depth=1, detections=(3, 0, 9)) == [(3, "c4"), (1, "c4")]


@pytest.mark.parametrize("grid_size", [7, 8])
def test_pyramid_cell_bounds_the_bins_that_the_operator_pools(grid_size):
    corners = np.random.default_rng(0).uniform(0, 90, (1, grid_size, grid_size, 2))
    shifted = np.concatenate([corners, corners + 5], 3).astype(np.float32)
    outputs = make_detection_outputs([(9, 9)]) | {REGULAR_BINS.name: 0 * shifted, SHIFTED_BINS.name: shifted}
    schema = build_output_schema(uses_nms=False, bins="grid", pyramid=(6, 3, 1))
    sampling = build_result_with_offsets(outputs, schema).detections[0].sampling
    assert (sampling.unit, sampling.layers, [level.size for level in sampling.pyramid]) == (None, [], [6, 3, 1])
    signs = torch.tensor([-1.0, -1, 1, 1])
    signed_coordinates = (torch.from_numpy(shifted) * signs).permute(3, 0, 1, 2)
    for level in sampling.pyramid:
        expected = 4 * spatial_pyramid_pool(signed_coordinates, [level.size]).T * signs
        np.testing.assert_allclose(level.cells, expected, atol=0.01)


def test_build_result_splits_spp_cells_by_level_and_ignores_padding_detections():
    cells = np.arange(2 * 5 * 4, dtype=np.float32).reshape(2, 5, 1, 4)
    outputs = make_detection_outputs([(9, 9)] * 2) | {REGULAR_BINS.name: cells, COUNTS.name: np.array(1)}
    schema = build_output_schema(uses_nms=True, bins="pyramid", pyramid=(2, 1))
    (detection,) = msgspec.to_builtins(build_result_with_offsets(outputs, schema).detections)
    expected = list(map(tuple, (4 * cells[0, :, 0]).tolist()))
    assert detection["sampling"]["pyramid"] == [{"size": 2, "cells": expected[:4]}, {"size": 1, "cells": expected[4:]}]
    assert detection["sampling"]["bins"] == {"regular": expected, "shifted": expected}


def test_build_result_is_independent_of_output_order():
    outputs, _ = trace_box(detector := build_tiny_detector())
    schema = detector.output_schema
    reversed_schema = msgspec.structs.replace(schema, outputs=schema.outputs[::-1])
    actual = build_result_with_offsets(dict(reversed(outputs.items())), reversed_schema, dilation=True)
    assert actual == build_result_with_offsets(outputs, schema, dilation=True)
