"""The points that deformable heads, deformable attention and SPP blocks report, against what the operators read."""

import msgspec
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from deformserve.export.bundle import Manifest
from deformserve.models import ops
from deformserve.models.layers.csp import SppBlock
from deformserve.models.migrations import BUNDLE_FORMAT_VERSION
from deformserve.service.messages import InferenceJob
from deformserve.service.schemas.model_info import describe_model
from deformserve.service.schemas.params import DetectParams
from deformserve.service.schemas.results import Result
from deformserve.service.worker.pixel_budget import PixelBudget
from deformserve.service.worker.postprocessor import Postprocessor
from deformserve.service.worker.preprocessor import Preprocessor
from tests.support.image_outputs import compute_image_outputs
from tests.support.zoo import ENCODED_IMAGES, VERSION_3_CASES, load_case

IMAGE_SIZE = 230, 160


class OperatorRecorder(TorchDispatchMode):
    """Records the arguments of each call to the plugin `name`."""

    def __init__(self, name):
        super().__init__()
        self.name, self.calls = name, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() == f"deformserve::{self.name}":
            self.calls.append(args)
        return operator(*args, **(kwargs or {}))


class Worker:
    """Runs `detector` once, and postprocesses its outputs for any parameters."""

    def __init__(self, detector):
        self.manifest = Manifest(BUNDLE_FORMAT_VERSION, detector.spec, detector.output_schema, (), {})
        job = self._decode_job(DetectParams())
        self.outputs = compute_image_outputs(detector, job.pixels, job.transform.padded_size)
        self.transform = job.transform

    def _decode_job(self, params):
        job = InferenceJob(0, None, params, ENCODED_IMAGES[0])
        return Preprocessor(self.manifest, PixelBudget(10**7)).decode_image(job)

    def detect_objects(self, **param_values):
        job = self._decode_job(DetectParams(threshold=0, **param_values))
        body = Postprocessor(self.manifest, PixelBudget(10**7)).postprocess_outputs(job, self.outputs).body
        return msgspec.json.decode(body, type=Result)

    def map_to_canvas(self, points):
        return np.array(points) / self.transform.map_to_original(np.ones(2)) + self.transform.canvas_origin


def build_coordinate_map(feature_map):
    """Return [1, 2, H, W], in which each cell has its column and its row."""
    rows, columns = (torch.arange(float(side)) for side in feature_map.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))[None]


def select_interior(cells, feature_map):
    """Return the mask of `cells` [..., 2] whose four neighbors are all in `feature_map`."""
    return ((cells >= 0) & (cells <= np.array(feature_map.shape[:1:-1]) - 1)).all(-1)


@pytest.mark.parametrize("case", ["vfnet", "reppoints", "tood", "fcos", "foveabox", "dyhead", "centernet"])
def test_trace_reports_the_positions_that_the_deformable_convolution_reads(case):
    detector, checked_count = load_case(case), 0
    with OperatorRecorder("deform_conv2d") as recorder:
        worker = Worker(detector)
    layers = {layer.name: layer for layer in detector.output_schema.layers}
    group = min(1, detector.output_schema.layers[-1].groups - 1)
    for detection in worker.detect_objects(offsets=True, depth=1, group=group).detections[:20]:
        sampling = detection.sampling
        layer = layers[sampling.layers[0].name]
        assert sampling.level is None or f".levels.{sampling.level}." in layer.name
        reported_offsets, field = worker.outputs[layer.offset_output], layer.input_field
        _, offsets, *_ = next(call for call in recorder.calls if np.array_equal(call[1][0], reported_offsets))
        # Each filter selects one coordinate of one tap.
        weight = torch.eye(18).view(18, 9, 2).transpose(1, 2).reshape(18, 2, 3, 3)
        read_cells = ops.deform_conv2d(build_coordinate_map(offsets), offsets.split(18, 1)[group], weight, padding=1)
        column, row = field.map_to_cells(worker.map_to_canvas(sampling.unit)).round().astype(int)
        reported_cells = field.map_to_cells(worker.map_to_canvas(sampling.layers[0].points))
        mask = select_interior(reported_cells, offsets)
        np.testing.assert_allclose(reported_cells[mask], read_cells[0, :, row, column].view(9, 2)[mask], atol=0.01)
        checked_count += mask.sum()
    assert checked_count > 20


def test_moving_one_refinement_offset_moves_one_point_of_the_reppoints_set_and_its_box():
    detector = load_case("reppoints")
    detector.dense_head.log_moment_scales.zero_()
    (before, *_) = (worker := Worker(detector)).detect_objects(offsets=True).detections
    detector.dense_head.bbox_pred.bias[8:10] += torch.tensor([0.25, -0.5])
    (after, *_) = Worker(detector).detect_objects(offsets=True).detections
    points, stride = np.array(after.sampling.box_points), detector.dense_head.strides[after.sampling.level]
    expected_shifts = np.zeros((9, 2))
    expected_shifts[4] = worker.transform.map_to_original(np.array([-0.5, 0.25]) * stride)
    np.testing.assert_allclose(points - before.sampling.box_points, expected_shifts, atol=0.02)
    corners = points.mean(0) + np.outer([-1, 1], points.std(0, ddof=1))
    np.testing.assert_allclose(after.box, corners.clip(0, IMAGE_SIZE).ravel(), atol=0.02)


def test_vfnet_reports_a_star_around_the_unit():
    for detection in Worker(load_case("vfnet")).detect_objects(offsets=True).detections:
        sampling = detection.sampling
        np.testing.assert_allclose(sampling.box_points, sampling.layers[0].points, atol=0.02)
        (x1, y1), (x, y), (x2, y2) = sampling.box_points[::4]
        assert x1 < x < x2 and y1 < y < y2 and (x, y) == sampling.unit
        assert sampling.box_points == [(column, row) for row in (y1, y, y2) for column in (x1, x, x2)]
        assert [layer.name.split(".")[3] for layer in sampling.layers] == ["star", "box_tower"]


def test_tood_reports_where_it_reads_each_side():
    detector = load_case("tood")
    with OperatorRecorder("deform_conv2d") as recorder:
        worker = Worker(detector)
    box_maps = [call[0] for call in recorder.calls if call[2].shape == (4, 1, 1, 1)]
    for detection in worker.detect_objects(offsets=True).detections:
        box_map, stride = box_maps[detection.sampling.level], detector.dense_head.strides[detection.sampling.level]
        cells = worker.map_to_canvas(detection.sampling.box_points) / stride
        points = torch.tensor((cells + 0.5) / box_map.shape[:1:-1]).view(1, 1, 4, 1, 1, 2)
        sides = ops.ms_deform_attn([box_map.double()], points, torch.ones_like(points[..., 0])).flatten().numpy()
        np.testing.assert_allclose(detection.box, worker.transform.map_to_original(sides * stride), atol=0.3)


@pytest.mark.parametrize("case", ["deformable-detr", "dino"])
def test_attention_reports_the_positions_and_weights_that_the_operator_reads(case):
    detector = load_case(case)
    with OperatorRecorder("ms_deform_attn") as recorder:
        worker = Worker(detector)
    attention, *_ = (detection.sampling.attention for detection in worker.detect_objects(offsets=True).detections)
    assert [layer.name for layer in attention] == list(detector.output_schema.attention.layer_names[::-1])
    for layer, (values, points, weights) in zip(attention, reversed(recorder.calls), strict=False):
        reported_weights = torch.tensor([level.weights for level in layer.levels])
        query = (weights[0].transpose(1, 2).flatten(2) - reported_weights).abs().amax((1, 2)).argmin()
        assert reported_weights.sum() == pytest.approx(weights.shape[2], abs=0.01)
        for index, (level, value) in enumerate(zip(layer.levels, values, strict=True)):
            np.testing.assert_allclose(level.weights, weights[0, query, :, index].flatten(), atol=1e-4)
            level_points = points[0, query, :, index].reshape(1, -1, 1, 1, 1, 2)
            read_cells = ops.ms_deform_attn(
                [build_coordinate_map(value)], level_points, torch.ones(level_points.shape[:5])
            )
            reported_cells = worker.map_to_canvas(level.points) / level.stride
            mask = select_interior(reported_cells, value)
            np.testing.assert_allclose(reported_cells[mask], read_cells[0][mask], atol=0.01)
            assert mask.any() or index > 0


def test_moving_one_attention_offset_moves_one_point():
    detector = load_case("deformable-detr")
    detector.decoder.cls_score.weight.zero_()
    name = detector.output_schema.attention.layer_names[-1]
    (before,) = (worker := Worker(detector)).detect_objects(offsets=True, layer=name).detections[0].sampling.attention
    detector.decoder.layers[-1].cross_attn.sampling_offsets.bias[2:4] += torch.tensor([1.5, -2.0])
    (after,) = Worker(detector).detect_objects(offsets=True, layer=name).detections[0].sampling.attention
    shifts = np.subtract(*([level.points for level in layer.levels] for layer in (after, before)))
    expected = np.zeros_like(shifts)
    expected[0, 1] = worker.transform.map_to_original(np.array([1.5, -2.0]) * after.levels[0].stride)
    np.testing.assert_allclose(shifts, expected, atol=0.02)


@pytest.mark.parametrize("case", ["yolox", "rtmdet"])
def test_windows_are_the_cells_that_the_spp_block_pools(case):
    detector = load_case(case)
    worker, field = Worker(detector), detector.output_schema.spp.field
    (block,) = (module for module in detector.modules() if isinstance(module, SppBlock))
    block.conv1 = block.conv2 = torch.nn.Identity()
    coordinates = build_coordinate_map(torch.empty(1, 1, *(side // 32 for side in worker.transform.padded_size[::-1])))
    bounds = block(torch.cat([-coordinates, coordinates], 1))[0].abs().unflatten(0, (-1, 2, 2))[1:]
    for detection in worker.detect_objects(offsets=True).detections[:20]:
        corners = field.map_to_cells(
            worker.map_to_canvas([np.reshape(w.box, (2, 2)) for w in detection.sampling.windows])
        )
        center = corners[0].mean(0)
        assert np.abs(center - field.map_to_cells(worker.map_to_canvas(detection.sampling.unit))).max() < 1
        column, row = center.round().astype(int)
        cells = (corners + np.array([[0.5], [-0.5]])).clip(0, coordinates[0, :, -1, -1].numpy())
        np.testing.assert_allclose(cells, bounds[..., row, column], atol=0.01)


@pytest.mark.parametrize("case", [case for case in VERSION_3_CASES if case not in ("htc", "deformable-detr+two-stage")])
def test_worker_draws_each_view_of_a_family(case):
    worker = Worker(load_case(case))
    views = set(describe_model(worker.manifest, []).views)
    expected = {"yolox": {"pyramid"}, "rtmdet": {"pyramid"}, "deformable-detr": {"points"}, "dino": {"points"}}
    assert views == {"overview", "boxes", "photo"} | expected.get(case, {"points", "dilation"})
    for zoom in (False, True):
        options = {"overlay": True, "zoom": zoom, "detections": tuple(range(10))}
        assert len({worker.detect_objects(view=view, **options).overlay for view in views}) == len(views)
