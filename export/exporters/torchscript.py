"""Exports one TorchScript file for every device, precision, batch size and padded size."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from deformserve.export.bundle import Artifact
from deformserve.export.exporters.job import ExportJob
from deformserve.export.torchscript import write_scripted_module


def save_torchscript(detector: nn.Module, path: Path) -> None:
    """Save `detector` scripted and unfrozen, so that the file fixes no device, precision, batch size or image size."""
    write_scripted_module(detector, buffer := io.BytesIO())
    # The debug records contain the path and text of each source file, including the user's own.
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as archive:
        for record in source.infolist():
            if not record.filename.endswith(".debug_pkl"):
                archive.writestr(record, source.read(record))


def export_artifacts(job: ExportJob, artifacts: Sequence[Artifact]) -> Sequence[Artifact]:
    """Write the TorchScript file. This is the format's `Exporter`."""
    (artifact,) = artifacts
    save_torchscript(job.detector, job.directory / artifact.file)
    return artifacts
