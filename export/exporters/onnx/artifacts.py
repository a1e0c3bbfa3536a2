"""Writes a detector's ONNX files: one for each precision."""

import pickle
from collections.abc import Sequence
from pathlib import Path

import loky
import onnx
import torch

from deformserve.export.bundle import Artifact
from deformserve.export.exporters.job import MIN_IMAGE_COUNT, ExportJob
from deformserve.export.exporters.onnx.model import export_detector
from deformserve.export.quantization.calibrate import calibrate_model
from deformserve.export.quantization.quantize import quantize_model
from deformserve.export.reference_cases import create_batch
from deformserve.models.detector import Detector
from deformserve.models.precision import set_precision


def _write_fp16(pickled_detector: bytes, path: Path) -> None:
    detector = pickle.loads(pickled_detector)
    set_precision(detector, torch.float16)
    onnx.save(export_detector(detector), path)


def _write_int8(job: ExportJob, fp32_model: onnx.ModelProto, artifact: Artifact) -> list[Artifact]:
    """Return `artifact`, or nothing if `job` has neither a calibration nor enough images for one."""
    detector, calibration = job.detector, job.calibration
    assert isinstance(detector, Detector)
    plan, (images, _) = detector.build_quantization_plan(), job.split_images()
    if images:
        job.report_progress(f"Calibrating int8 on {len(images)} images")
        batches = (create_batch([image], detector.spec.input) for image in images)
        calibration = calibrate_model(fp32_model, plan, batches, loky.cpu_count())
    if calibration is None:
        job.report_progress(
            f"Excluding int8: calibration requires --images with at least {MIN_IMAGE_COUNT} images;"
            f" got {len(job.images)}"
        )
        return []
    job.report_progress("Quantizing to int8")
    onnx.save(quantize_model(fp32_model, plan, calibration), job.directory / artifact.file)
    return [artifact]


def export_artifacts(job: ExportJob, artifacts: Sequence[Artifact]) -> Sequence[Artifact]:
    """Write the requested ONNX files. This is the format's `Exporter`."""
    by_precision = {artifact.precisions[0]: artifact for artifact in artifacts}
    fp32, fp16, int8 = by_precision.get("fp32"), by_precision.get("fp16"), by_precision.get("int8")
    written = [artifact for artifact in (fp32, fp16) if artifact]
    # Each export occupies one core for many seconds, and torch's exporter is not thread-safe.
    with loky.ProcessPoolExecutor(1) as executor:
        fp16_future = fp16 and executor.submit(_write_fp16, pickle.dumps(job.detector), job.directory / fp16.file)
        if fp32 or int8:
            fp32_model = export_detector(job.detector)
            if fp32:
                onnx.save(fp32_model, job.directory / fp32.file)
            if int8:
                written += _write_int8(job, fp32_model, int8)
        if fp16_future:
            fp16_future.result()
    return written
