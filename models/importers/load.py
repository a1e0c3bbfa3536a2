"""Selects the importer for a checkpoint."""

from pathlib import Path

from deformserve.models.checkpoint import is_checkpoint, load_checkpoint
from deformserve.models.detector import Detector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.default import load_default_detector
from deformserve.models.importers.mmdetection.load import load_mmdetection_checkpoint


def load_detector(path: Path | None, config: Path | None = None) -> Detector:
    """Return the detector in a checkpoint, in eval mode.

    Args:
        path: a deformserve or MMDetection checkpoint, or None for the default detector.
        config: an MMDetection config file, which overrides the config in the checkpoint.

    Raises:
        CheckpointError: if the checkpoint cannot be read or is not supported.
    """
    if path is not None and not is_checkpoint(path):
        return load_mmdetection_checkpoint(path, config)
    if config is not None:
        raise CheckpointError(
            f"--config is for MMDetection's checkpoints, and {path or 'the default detector'} has its own spec"
        )
    return load_default_detector() if path is None else load_checkpoint(path)
