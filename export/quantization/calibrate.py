"""Measures activation ranges on images. The ranges are static, so a result never depends on the rest of its batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from deformserve.export.quantization.layers import find_activations, find_equalization_groups
from deformserve.export.runtime.batch import Batch
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.models.detector import QuantizationPlan

Calibration = dict[str, NDArray[np.float32]]
"""`<name>.range` [2] for each activation. Some also have `<name>.shift` [C] and then a scale `<name>.gain` [C]."""

# Widen the calibrated range by 25% inside residual blocks, where clipping error exceeds rounding error.
_RANGE_MARGIN = 1.25


def _compute_min_max(activation: NDArray[Any]) -> NDArray[Any]:
    """Return minima and maxima: [2, C] for a feature map [N, C, H, W], or [2, 1] for tokens."""
    axes = (0, 2, 3) if activation.ndim == 4 else None
    return np.reshape([activation.min(axes), activation.max(axes)], (2, -1))


def _compute_equalization_scale(peaks: NDArray[Any]) -> NDArray[Any]:
    """Return the scale [C] that maps each channel's peak to 1.

    It is at most 16 times the smallest scale, because a channel that is inactive in calibration can be active later.
    """
    return np.asarray(1 / np.maximum(peaks, peaks.max() / 16 + 1e-6), np.float32)


def _measure_ranges(
    model: ir.Model, plan: QuantizationPlan, batches: Iterable[Batch], threads: int
) -> dict[str, NDArray[Any]]:
    """Make the activations the outputs of `model`, and return their minima and maxima [batches, 2, C] by name."""
    activations = find_activations(model.graph, plan)
    model.graph.outputs.clear()
    model.graph.outputs.extend(activation.value for activation in activations)
    session = open_session(ir.to_proto(model).SerializeToString(), None, create_session_options(threads))
    ranges_by_batch = [list(map(_compute_min_max, session.run(None, batch.build_inputs()))) for batch in batches]
    return {
        activation.name: np.stack(ranges) for activation, *ranges in zip(activations, *ranges_by_batch, strict=True)
    }


def calibrate_model(
    model: onnx.ModelProto, plan: QuantizationPlan, batches: Iterable[Batch], threads: int
) -> Calibration:
    """Calibrate the fp32 `model`. An activation's range is the mean, over `batches`, of its minimum and its maximum."""
    ir_model = ir.from_proto(model)
    equalization_groups = find_equalization_groups(ir_model.graph, plan)
    ranges = _measure_ranges(ir_model, plan, batches, threads)

    calibration: Calibration = {}
    # The ranges of the stem's channels differ tenfold, so an extra Mul node scales each channel to fill 8 bits.
    stem_output = f"{plan.first_layer}.input"
    calibration[f"{stem_output}.gain"] = channel_scale = _compute_equalization_scale(ranges[stem_output][:, 1].mean(0))
    ranges[stem_output] *= channel_scale
    for branch_layer, shortcut_layer in plan.residual_layers.items():
        # The two terms of a residual sum can have large means that cancel. Moving bias between them narrows both.
        if shortcut_layer is None or f"{branch_layer}.sum" not in ranges:
            continue
        branch, shortcut = f"{branch_layer}.output", f"{shortcut_layer}.output"
        shift = (ranges[branch] - ranges[shortcut]).mean((0, 1)) / 2
        for name, signed_shift in ((shortcut, shift), (branch, -shift)):
            calibration[f"{name}.shift"] = signed_shift
            ranges[name] += signed_shift
    for names in equalization_groups:
        peaks = np.abs([ranges[name] for name in names]).max(2).mean(1)  # [activations, C]
        # The square root equalizes halfway. Full equalization costs the consumers' weights too much precision.
        channel_scale = _compute_equalization_scale((peaks / (peaks.max(1, keepdims=True) + 1e-6)).mean(0)) ** 0.5
        for name in names:
            calibration[f"{name}.gain"] = channel_scale
            ranges[name] *= channel_scale * (_RANGE_MARGIN if len(names) == 1 else 1)
    for name, min_max in ranges.items():
        calibration[f"{name}.range"] = np.array([min_max[:, 0].min(1).mean(), min_max[:, 1].max(1).mean()])
    return calibration
