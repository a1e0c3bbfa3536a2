"""Measures each reduced precision of a bundle on the user's images, and records those that `auto` may select."""

import math

import loky
from msgspec.structs import replace

from deformserve.export.accuracy.ap_loss import MIN_OBJECT_COUNT, ApLossEstimator
from deformserve.export.accuracy.rounding import simulate_precision
from deformserve.export.bundle import Artifact, Bundle
from deformserve.export.default import mark_default_precisions
from deformserve.export.exporters.job import MIN_IMAGE_COUNT, ExportJob
from deformserve.export.runtime.backends import Precision
from deformserve.export.runtime.batch import Runtime
from deformserve.export.runtime.load import load_first_usable
from deformserve.export.runtime.pytorch import DTYPES, TorchRuntime
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.models.detector import Detector

MAX_AP_LOSS = 0.4
"""In AP points."""


def _open_runtime(detector: Detector, bundle: Bundle, precision: Precision) -> Runtime:
    """Return the CPU runtime that would serve `precision`, or for fp16 and bf16 a simulation."""
    if precision in ("fp16", "bf16"):
        return TorchRuntime(simulate_precision(detector, DTYPES[precision]), detector.output_schema)
    targets = list_candidate_targets(bundle.manifest.artifacts, None, "auto", precision)
    return load_first_usable(bundle, targets, loky.cpu_count())[1]


def _measure_ap_losses(job: ExportJob, bundle: Bundle) -> dict[Precision, float]:
    """Return the estimated loss of each precision that `auto` could select; none if there are too few detections."""
    detector, (_, images) = job.detector, job.split_images()
    assert isinstance(detector, Detector)
    job.report_progress(f"Detecting objects in fp32 on {len(images)} images")
    estimator = ApLossEstimator(_open_runtime(detector, bundle, "fp32"), images, detector.spec)
    if estimator.object_count < MIN_OBJECT_COUNT:
        job.report_progress(
            f"Reduced precisions are unchecked: the check requires {MIN_OBJECT_COUNT} detections,"
            f" and fp32 has {estimator.object_count}; add images to --images"
        )
        return {}
    available = {
        precision for artifact in bundle.manifest.artifacts for precision in artifact.list_reduced_precisions()
    }
    ap_losses: dict[Precision, float] = {}
    for precision in ("int8", "fp16", "bf16"):
        # `auto` selects bf16 only on a CPU, and only if it cannot select int8.
        if precision in available and not (precision == "bf16" and ap_losses.get("int8", math.inf) <= MAX_AP_LOSS):
            job.report_progress(f"Comparing {precision} with fp32")
            ap_loss = ap_losses[precision] = estimator.estimate_loss(_open_runtime(detector, bundle, precision))
            verdict = "`auto` can select it" if ap_loss <= MAX_AP_LOSS else f"only --precision {precision} selects it"
            job.report_progress(f"{precision} loses an estimated {ap_loss:.2f} AP (limit {MAX_AP_LOSS}), so {verdict}")
    return ap_losses


def check_precisions(job: ExportJob, bundle: Bundle) -> list[Artifact]:
    """Return the artifacts of `bundle`, with `checked_precisions` and `ap_losses` set."""
    artifacts = list(bundle.manifest.artifacts)
    if not any(job.split_images()):
        if job.calibration is not None:
            return list(map(mark_default_precisions, artifacts))
        job.report_progress(
            f"`auto` will select fp32. To check the faster precisions, pass --images with {MIN_IMAGE_COUNT} or more"
        )
        return artifacts
    ap_losses = _measure_ap_losses(job, bundle)

    def record_losses(artifact: Artifact) -> Artifact:
        losses = {name: ap_losses[name] for name in artifact.list_reduced_precisions() if name in ap_losses}
        checked = tuple(name for name, ap_loss in losses.items() if ap_loss <= MAX_AP_LOSS)
        return replace(artifact, ap_losses=losses, checked_precisions=checked)

    return list(map(record_losses, artifacts))
