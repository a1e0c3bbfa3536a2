"""The parity check: compares a runtime's outputs with those of the eager fp32 model.

It compares every output in the schema with no score threshold, so a model that detects nothing cannot pass. After NMS,
two correct runtimes can select differently among near ties, so only a quantile of the detections must be in tolerance.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deformserve.export.reference_cases import ReferenceCase
from deformserve.export.runtime.backends import Precision
from deformserve.export.runtime.batch import Batch, Outputs, Runtime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.errors import DeformserveError
from deformserve.models.outputs import (
    BOXES,
    COUNTS,
    LABELS,
    RAW_PREDICTIONS,
    REGULAR_BINS,
    SCORES,
    OutputSchema,
    OutputSpec,
    ToleranceClass,
)

OutputErrors = dict[str, tuple[float, float]]
"""An error and its limit, by output name or by tolerance class."""

# The input size, in pixels, up to which `Tolerance.box_error` applies unscaled.
_REFERENCE_SIZE = 640
_LABEL_MISMATCH_DISTANCE = 1e6
# Relative to the lowest score.
_SCORE_TIE_TOLERANCE = 1e-4
_CATEGORICAL_CLASSES: tuple[ToleranceClass, ...] = "labels", "levels"


class ParityError(DeformserveError):
    """A runtime's outputs differ from the eager model's by more than the tolerance."""


class Tolerance(NamedTuple):
    statistic: Callable[[NDArray[Any]], Any]
    """Reduces absolute errors. At a reduced precision, a few low-confidence detections have large errors."""
    box_error: float
    """In pixels. It scales in proportion for an input larger than `_REFERENCE_SIZE`."""
    score_error: float
    dense_error: float
    """For offsets, in cells; for modulation, absolute; for raw predictions, relative to their mean magnitude."""
    label_mismatch_rate: float
    """The fraction of detections whose label can differ, because two classes can tie."""
    nms_quantile: float
    """After NMS, the fraction of detections that must be within the limits."""
    logit_rounding: float = 0.0
    """After NMS, the rounding error that a logit can have, as a fraction of the largest raw prediction."""

    def get_limit(self, tolerance_class: ToleranceClass) -> float:
        """Return the limit on the absolute error of an output in `tolerance_class`."""
        limits: dict[ToleranceClass, float] = {
            "boxes": self.box_error,
            "bins": 2 * self.box_error,
            "points": 2 * self.box_error,
            "scores": self.score_error,
            "labels": 0,
            "levels": 0,
            "counts": 0,
            "offsets": self.dense_error,
            "masks": self.dense_error,
            "witness": self.dense_error,
        }
        return limits[tolerance_class]


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(
        np.max, box_error=0.1, score_error=1e-3, dense_error=2e-3, label_mismatch_rate=0.02, nms_quantile=0.9
    ),
    "fp16": Tolerance(
        np.mean,
        box_error=3.0,
        score_error=5e-3,
        dense_error=0.02,
        label_mismatch_rate=0.15,
        nms_quantile=0.5,
        logit_rounding=2**-7,
    ),
    "bf16": Tolerance(
        np.mean, box_error=8.0, score_error=0.02, dense_error=0.1, label_mismatch_rate=0.3, nms_quantile=0.5
    ),
    "int8": Tolerance(
        np.mean, box_error=10.0, score_error=0.03, dense_error=0.2, label_mismatch_rate=0.5, nms_quantile=0.5
    ),
}


def _compute_distances(expected: NDArray[Any], actual: NDArray[Any]) -> NDArray[Any]:
    """Return the pairwise Chebyshev distances [K, K] of two outputs [K, ...], over the first four values of each."""
    first, second = (array.reshape(len(array), -1)[:, :4].astype(np.float64) for array in (expected, actual))
    return np.asarray(np.abs(first[:, None] - second).max(2))


def _align_detections(expected: Outputs, actual: Outputs, schema: OutputSchema) -> Outputs:
    """Return the per-detection outputs of `actual`, reordered so that row i is nearest to expected detection i.

    Runtimes can order tied scores differently.
    """
    # Boxes that are clipped to the image can coincide. Their scores and bins then distinguish them.
    match_outputs = [output for output in (BOXES, SCORES, REGULAR_BINS) if output in schema.outputs]
    distances = sum(_compute_distances(expected[output.name], actual[output.name]) for output in match_outputs)
    if schema.uses_nms:
        # Per-class NMS can keep one region once for each class.
        distances = distances + _LABEL_MISMATCH_DISTANCE * (expected[LABELS.name][:, None] != actual[LABELS.name])
    indices = np.argmin(distances, 1)
    return {output.name: actual[output.name][indices] for output in schema.outputs if output.scope == "detection"}


def _bound_score_rounding(expected: Outputs, tolerance: Tolerance) -> NDArray[Any]:
    """Return the score error [K] that rounding alone explains.

    Floating-point error is relative, so it grows with the logits, and a sigmoid or softmax propagates it with the slope
    p * (1 - p). That is near zero for background, but NMS keeps the detections at which it is steepest.
    """
    scores, max_logit = expected[SCORES.name], np.abs(expected[RAW_PREDICTIONS.name]).max()
    return np.asarray(scores * (1 - scores) * tolerance.logit_rounding * max_logit)


def _select_comparable_detections(expected: Outputs, actual: Outputs, schema: OutputSchema) -> NDArray[np.bool_]:
    """Return a mask [K] of the expected detections that a correct NMS must also select."""
    scores, min_actual_score = expected[SCORES.name], actual[SCORES.name].min()
    # Past the count, an architecture with raw predictions returns the detections below its score threshold.
    # A user's module can return anything there.
    is_valid = scores > 0 if RAW_PREDICTIONS in schema.outputs else np.arange(len(scores)) < expected[COUNTS.name]
    # Any of the detections that tie for the lowest score can be excluded.
    return np.asarray(is_valid & (np.abs(scores - min_actual_score) >= _SCORE_TIE_TOLERANCE * min_actual_score))


def _compute_detection_errors_with_nms(
    expected: Outputs, actual: Outputs, tolerance: Tolerance, schema: OutputSchema
) -> OutputErrors:
    """Return, for each per-detection output, a quantile over the detections of their largest absolute errors."""
    is_comparable = _select_comparable_detections(expected, actual, schema)
    if not is_comparable.any():
        return {}
    aligned, errors = _align_detections(expected, actual, schema), {}
    for output in (output for output in schema.outputs if output.scope == "detection"):
        max_errors = np.abs(aligned[output.name] - expected[output.name]).reshape(len(is_comparable), -1).max(1)
        if output.tolerance_class == "scores" and RAW_PREDICTIONS in schema.outputs:
            max_errors = (max_errors - _bound_score_rounding(expected, tolerance)).clip(min=0)
        error = np.quantile(max_errors[is_comparable], tolerance.nms_quantile, method="lower")
        errors[output.name] = float(error), tolerance.get_limit(output.tolerance_class)
    return errors


def _compute_detection_errors_without_nms(
    expected: Outputs, actual: Outputs, tolerance: Tolerance, schema: OutputSchema
) -> OutputErrors:
    """Return, for each per-detection output, its error over all detections."""
    aligned, errors = _align_detections(expected, actual, schema), {}
    for output in (output for output in schema.outputs if output.scope == "detection"):
        differences = np.abs(aligned[output.name] - expected[output.name])
        if output.tolerance_class in _CATEGORICAL_CLASSES:
            errors[output.name] = float(np.mean(differences != 0)), tolerance.label_mismatch_rate
        else:
            errors[output.name] = float(tolerance.statistic(differences)), tolerance.get_limit(output.tolerance_class)
    return errors


def _compute_image_error(
    output: OutputSpec, expected: Outputs, actual: Outputs, tolerance: Tolerance, schema: OutputSchema
) -> tuple[float, float]:
    """Return the error of the per-image `output`, and its limit."""
    error = tolerance.statistic(np.abs(actual[output.name] - expected[output.name]))
    limit = tolerance.get_limit(output.tolerance_class)
    if output.tolerance_class == "witness":
        error = error / max(1, np.abs(expected[output.name]).mean())
    elif output.tolerance_class == "counts" and schema.uses_nms:
        limit = 1 + tolerance.label_mismatch_rate * len(expected[SCORES.name])
    return float(error), limit


def compute_output_errors(
    expected: Outputs, actual: Outputs, tolerance: Tolerance, schema: OutputSchema
) -> OutputErrors:
    """Compare one image's outputs.

    Args:
        expected: every output in `schema`, without the batch axis.

    Returns:
        The error and its limit by output name. If an output of `actual` is missing, has the wrong shape or is not
        finite, only that output, with an infinite error.
    """
    for name in schema.names:
        if name not in actual or actual[name].shape != expected[name].shape or not np.isfinite(actual[name]).all():
            return {name: (np.inf, 0.0)}
    compute_errors = _compute_detection_errors_with_nms if schema.uses_nms else _compute_detection_errors_without_nms
    return compute_errors(expected, actual, tolerance, schema) | {
        output.name: _compute_image_error(output, expected, actual, tolerance, schema)
        for output in schema.outputs
        if output.scope == "image"
    }


def _check_limits(errors: OutputErrors, target: ExecutionTarget, batch: Batch) -> None:
    violations = [
        f"`{name}` has error {error:.3g} (limit {limit:g})"
        for name, (error, limit) in sorted(errors.items())
        if error > limit
    ]
    if violations:
        width, height = batch.padded_size
        raise ParityError(
            f"{target} differs from the model on a batch of {len(batch.images)} at {width} x {height}:"
            f" {', '.join(violations)}"
        )


def _compute_limit_fraction(error_and_limit: tuple[float, float]) -> float:
    error, limit = error_and_limit
    return error / (limit or 1)


def check_parity(runtime: Runtime, target: ExecutionTarget, cases: Iterable[ReferenceCase]) -> OutputErrors:
    """Run `cases` on `runtime`, with the tolerance of `target.precision`.

    Returns:
        For each tolerance class, the error that was the largest fraction of its limit, and that limit.

    Raises:
        ParityError: if an error exceeds its limit.
    """
    schema, base_tolerance = runtime.output_schema, TOLERANCES[target.precision]
    tolerance_classes = {output.name: output.tolerance_class for output in schema.outputs}
    errors_by_class: dict[str, list[tuple[float, float]]] = {}
    for batch, expected_outputs in cases:
        size_factor = max(1, max(batch.padded_size) / _REFERENCE_SIZE)
        tolerance = base_tolerance._replace(box_error=base_tolerance.box_error * size_factor)
        for expected, actual in zip(expected_outputs, runtime.submit(batch)(), strict=True):
            errors = compute_output_errors(expected, actual, tolerance, schema)
            _check_limits(errors, target, batch)
            for name, error_and_limit in errors.items():
                errors_by_class.setdefault(tolerance_classes[name], []).append(error_and_limit)
    return {name: max(errors_by_class[name], key=_compute_limit_fraction) for name in sorted(errors_by_class)}
