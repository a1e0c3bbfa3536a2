"""The default detector's packaged calibration and checked precisions, and its directory name in the user's cache."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from deformserve import models
from deformserve.export.bundle import Artifact, declare_artifacts
from deformserve.export.runtime.backends import FORMATS, Precision

_MODELS_DIRECTORY = Path(models.__file__).parent
_EXPORT_DIRECTORY = Path(__file__).parent
DEFAULT_CALIBRATION_PATH = _MODELS_DIRECTORY / "weights" / "int8.safetensors"
# Their AP on labeled images is within 0.4 of fp32's: see docs/performance.md.
_CHECKED_PRECISIONS: tuple[Precision, ...] = "int8", "fp16"


def mark_default_precisions(artifact: Artifact) -> Artifact:
    """Return `artifact` of the default detector, with the precisions that need no check on a user's images."""
    checked = tuple(precision for precision in artifact.precisions if precision in _CHECKED_PRECISIONS)
    return replace(artifact, checked_precisions=checked)


def declare_default_artifacts() -> list[Artifact]:
    """Return every artifact that an export of the default detector can have."""
    return [mark_default_precisions(artifact) for name in FORMATS for artifact in declare_artifacts(name)]


def compute_default_bundle_name() -> str:
    """Return a name that hashes the source, weights and torch version, so that an upgrade serves no stale bundle."""
    digest = hashlib.sha256(version("torch").encode())
    paths = [*_MODELS_DIRECTORY.rglob("*.py"), *_MODELS_DIRECTORY.glob("weights/*"), *_EXPORT_DIRECTORY.rglob("*.py")]
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return f"default-{digest.hexdigest()[:12]}"
