"""Builds a bundle: exports each artifact, and keeps it only if it passes the parity check."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import loky
from msgspec.structs import replace
from numpy.typing import NDArray

from deformserve.export.accuracy.check import check_precisions
from deformserve.export.bundle import (
    REFERENCE_CASES_FILE,
    Artifact,
    Bundle,
    Manifest,
    declare_artifacts,
    stage_directory,
    write_manifest,
)
from deformserve.export.default import declare_default_artifacts
from deformserve.export.exporters.job import Exporter, ExportJob, ProgressCallback
from deformserve.export.parity import OutputErrors, ParityError
from deformserve.export.quantization.calibrate import Calibration
from deformserve.export.reference_cases import ReferenceCase, generate_synthetic_batches, save_reference_cases
from deformserve.export.runtime.backends import FORMATS, FormatName
from deformserve.export.runtime.load import find_first_usable, verify_artifact
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.detector import Detector
from deformserve.models.detectors.custom import CustomDetector
from deformserve.models.errors import DeformserveError
from deformserve.models.migrations import BUNDLE_FORMAT_VERSION

# Each check is a process with its own copy of the model.
_MAX_CONCURRENT_CHECKS = 3


def _write_reference_cases(job: ExportJob) -> None:
    # The inputs are synthetic, because a bundle is distributed more widely than its calibration images.
    batches = generate_synthetic_batches(job.detector.spec.input)
    eager_runtime = TorchRuntime(job.detector, job.detector.output_schema)
    cases = [ReferenceCase(batch, eager_runtime.submit(batch)()) for batch in batches]
    save_reference_cases(cases, job.directory / REFERENCE_CASES_FILE)


def _export_artifacts(job: ExportJob, artifacts: Sequence[Artifact]) -> Sequence[Artifact]:
    """Export `artifacts`, which have one format, and return those that were written."""
    export_format = FORMATS[artifacts[0].format]
    job.report_progress(f"Exporting {export_format.title}")
    exporter: Exporter = resolve_name(export_format.exporter)
    return exporter(job, artifacts)


def _describe_bundle(job: ExportJob, artifacts: Sequence[Artifact]) -> Bundle:
    """Return the bundle of `artifacts` in the staging directory, without the digests that `write_manifest` computes."""
    manifest = Manifest(BUNDLE_FORMAT_VERSION, job.detector.spec, job.detector.output_schema, tuple(artifacts), {})
    file_names = REFERENCE_CASES_FILE, *(artifact.file for artifact in artifacts)
    return Bundle(manifest, {name: str(job.directory / name) for name in file_names})


def _write_manifest(job: ExportJob, artifacts: Sequence[Artifact]) -> Manifest:
    return write_manifest(job.directory, job.detector.spec, job.detector.output_schema, artifacts).manifest


def _verify_in_subprocess(bundle: Bundle, target: ExecutionTarget, threads: int) -> OutputErrors:
    """Run the parity check in a process that has never imported the model."""
    # One executor for each check: loky reports a process that grows from job to job as a memory leak.
    with loky.ProcessPoolExecutor(1) as executor:
        errors: OutputErrors = executor.submit(verify_artifact, bundle, target, threads).result()
    return errors


def _export_and_verify(job: ExportJob, artifacts_by_format: Sequence[Sequence[Artifact]]) -> list[Artifact]:
    """Return the artifacts that pass on the CPU, and delete the others. A failure in fp32 raises `ParityError`."""
    verified, checks = [], []
    check_count = min(_MAX_CONCURRENT_CHECKS, loky.cpu_count())
    threads = loky.cpu_count() // check_count
    with ExitStack() as stack:
        # One format is checked while the next is exported.
        executor = ThreadPoolExecutor(check_count)
        stack.callback(executor.shutdown, cancel_futures=True)
        for requested in artifacts_by_format:
            for artifact in _export_artifacts(job, requested):
                bundle, target = (
                    _describe_bundle(job, [artifact]),
                    ExecutionTarget(artifact.format, artifact.precisions[0]),
                )
                checks.append((artifact, executor.submit(_verify_in_subprocess, bundle, target, threads)))
        for artifact, check in checks:
            job.report_progress(f"Checking {artifact.file} against the model")
            try:
                verified.append(replace(artifact, parity=check.result()))
            except ParityError as error:
                if "fp32" in artifact.precisions:
                    raise
                job.report_progress(f"Excluding {artifact.file}: {error}")
                (job.directory / artifact.file).unlink()
    return verified


def _restrict_custom_artifacts(artifacts: Sequence[Artifact]) -> list[Artifact]:
    """Return the artifacts for a user's module, which run only in fp32 and on their format's own backend.

    The module does not declare which tensors must stay fp32. It may also use operators, such as RoiAlign, on which
    OpenVINO differs only for inputs that the reference cases lack.
    """
    return [
        replace(artifact, precisions=("fp32",), excluded_backends=("openvino",) if artifact.format == "onnx" else ())
        for artifact in artifacts
        if "fp32" in artifact.precisions
    ]


def build_bundle(
    detector: Detector | CustomDetector,
    directory: Path,
    formats: Collection[FormatName] = tuple(FORMATS),
    images: Sequence[NDArray[Any]] = (),
    calibration: Calibration | None = None,
    report_progress: ProgressCallback = lambda message: None,
) -> Manifest:
    """Export `detector` to a bundle, and return its manifest.

    Args:
        directory: absent, empty or a bundle. It changes only if the export succeeds.
        formats: the formats to export.
        images: RGB uint8 [height, width, 3], resized for the detector. If there are enough, some calibrate int8 and
            the others check the reduced precisions. They are not stored.
        calibration: the default detector's packaged int8 ranges, used if there are too few `images`.
        report_progress: called with one line for each step.
    """
    if not formats or not set(formats) <= FORMATS.keys():
        raise DeformserveError(f"formats is {formats!r}; expected one or more of {', '.join(FORMATS)}")
    with stage_directory(directory) as staging_directory:
        job = ExportJob(detector, staging_directory, images, calibration, report_progress)
        _write_reference_cases(job)
        artifacts_by_format = [declare_artifacts(name) for name in FORMATS if name in formats]
        if isinstance(detector, CustomDetector):
            artifacts_by_format = list(map(_restrict_custom_artifacts, artifacts_by_format))
        artifacts = _export_and_verify(job, artifacts_by_format)
        if isinstance(detector, Detector):
            artifacts = check_precisions(job, _describe_bundle(job, artifacts))
        return _write_manifest(job, artifacts)


def build_minimal_bundle(
    detector: Detector,
    directory: Path,
    targets: Sequence[ExecutionTarget],
    calibration: Calibration,
    report_progress: ProgressCallback,
) -> None:
    """Export the default `detector` for `targets`, in order, up to the first one that passes on its own device.

    An artifact that fails stays in the bundle, so that workers use it once the cause, such as a missing compiler, is
    fixed. The other arguments are those of `build_bundle`.
    """
    with stage_directory(directory) as staging_directory:
        job = ExportJob(detector, staging_directory, (), calibration, report_progress)
        _write_reference_cases(job)
        artifacts: list[Artifact] = []

        def export_and_verify(target: ExecutionTarget) -> OutputErrors:
            (artifact,) = [artifact for artifact in declare_default_artifacts() if artifact.supports(target)]
            if artifact not in artifacts:
                artifacts.extend(_export_artifacts(job, [artifact]))
            report_progress(f"Checking {target} against the model")
            return _verify_in_subprocess(_describe_bundle(job, artifacts), target, loky.cpu_count())

        find_first_usable(targets, export_and_verify)
        _write_manifest(job, artifacts)
