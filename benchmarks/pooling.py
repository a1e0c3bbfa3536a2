"""The ONNX forms of RoI pooling on one CPU thread, and detectors with 80 classes: `python -m benchmarks.pooling`."""

import math
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import typer

from benchmarks.report import describe_hardware, measure_latency, print_table
from deformserve.export.exporters.onnx.model import export_detector
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.export.runtime.onnx_overloads import select_cpu_overloads
from deformserve.models import ops
from deformserve.models.spec import InputSpec
from deformserve.models.training.initialization import build_paper_spec
from tests.support.operators import build_onnx_inputs, create_openvino_call, export_function
from tests.support.tiny import build_tiny_detector

FPN_SCALES = [1 / 4, 1 / 8, 1 / 16, 1 / 32]


def make_rois(roi_count, height, width):
    """Return boxes [1, roi_count, 4] within the image. Their sizes are log-uniform from 24 to 600 pixels."""
    sides = 24 * (torch.rand(1, roi_count, 1) * math.log(600 / 24)).exp()
    sizes = sides * (0.3 * torch.randn(1, roi_count, 1) * torch.tensor([1, -1])).exp()
    image_size = torch.tensor([width, height])
    centers = torch.rand(1, roi_count, 2) * image_size
    return torch.cat([(centers - sizes / 2).clamp(min=0), (centers + sizes / 2).minimum(image_size)], 2)


def list_pooling_cases():
    """Yield the name, the function and the inputs of each case."""

    def pool_levels(sampling_ratio, rois, *feature_maps):
        return ops.multilevel_roi_align(list(feature_maps), rois, FPN_SCALES, 7, sampling_ratio)

    fpn_inputs = [make_rois(1000, 800, 1088), *(torch.randn(1, 256, 200 >> level, 272 >> level) for level in range(4))]
    for sampling_ratio in (0, 2):
        name = f"FPN, 1,000 RoIs, 256 channels, sampling_ratio {sampling_ratio}"
        yield name, partial(pool_levels, sampling_ratio), fpn_inputs
    yield (
        "Default detector, 100 RoIs, 64 channels",
        partial(ops.deform_roi_pool, size=8, spatial_scale=1 / 8),
        [torch.randn(1, 64, 60, 80), make_rois(100, 480, 640), torch.randn(1, 100, 8, 8, 2)],
    )
    dcn_v1 = {"size": 7, "spatial_scale": 1 / 16, "samples": 4, "convention": "authors"}
    yield (
        "DCN v1, 300 RoIs, 256 channels",
        partial(ops.deform_roi_pool, **dcn_v1),
        [torch.randn(1, 256, 30, 40), make_rois(300, 480, 640), torch.randn(1, 300, 7, 7, 2)],
    )
    for name, channels, groups in (("offsets", 162, 1), ("scores", 81, 81)):
        yield (
            f"R-FCN's {name}, 300 RoIs, 80 classes",
            partial(ops.deform_ps_roi_pool, **dcn_v1),
            [torch.randn(1, 49 * channels, 30, 40), make_rois(300, 480, 640), torch.randn(1, 300, groups, 7, 7, 2)],
        )


def create_onnx_calls(model, inputs):
    """Return a call for each way to run `model`, by name. Each returns the first output."""
    serialized = model.SerializeToString()
    variants = {"ONNX Runtime": serialized, "ONNX Runtime, CPU overloads": select_cpu_overloads(serialized)}
    sessions = {name: open_session(variant, None, create_session_options(1)) for name, variant in variants.items()}
    return {name: lambda session=session: session.run(None, inputs)[0] for name, session in sessions.items()}


def measure_pooling():
    rows = []
    for name, function, tensors in list_pooling_cases():
        calls = create_onnx_calls(export_function(function, tensors, [[]] * len(tensors)), build_onnx_inputs(tensors))
        calls["torch"] = partial(function, *tensors)
        expected = calls["torch"]().numpy()
        for call in calls.values():
            # A sample within rounding error of the margin may be counted or not.
            assert np.mean(np.abs(np.asarray(call()) - expected) > 1e-3) < 1e-5
        rows.append([name, *(1e3 * latency for latency in measure_latency(calls, "cpu", 1, round_count=3).values())])
    print_table("RoI pooling on one thread, ms", ["", *calls], rows)


def measure_detector(family):
    spec = build_paper_spec(
        family, "resnet18", [f"class {index}" for index in range(80)], InputSpec(), [32, 400], False
    )
    pixels = np.random.default_rng(0).integers(0, 256, (1, 480, 640, 3), np.uint8)
    model = export_detector(build_tiny_detector(spec=spec))
    calls = create_onnx_calls(model, inputs := {"pixels": pixels, "sizes": np.array([[480, 640]])})
    # OpenVINO's speed at pooling depends on the layout that earlier layers produce, so it runs only whole models.
    if find_spec("openvino"):
        calls["OpenVINO"] = partial(create_openvino_call(model), inputs)
    rows = [[name, 1e3 * latency] for name, latency in measure_latency(calls, "cpu", 1, round_count=3).items()]
    print_table(f"{family}, ResNet-18, 80 classes, 640 x 480, fp32, one thread", ["", "ms per image"], rows)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(describe_hardware("cpu"))
    measure_pooling()
    for family in ("r-fcn", "faster-rcnn", "spp-net"):
        measure_detector(family)


if __name__ == "__main__":
    typer.run(main)
