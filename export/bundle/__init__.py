"""A bundle is a directory of exported models (artifacts) and reference cases, with a manifest that describes them."""

from deformserve.export.bundle.manifest import (
    MANIFEST_FILE,
    REFERENCE_CASES_FILE,
    Artifact,
    Bundle,
    BundleError,
    Manifest,
    declare_artifacts,
    read_manifest,
    write_manifest,
)
from deformserve.export.bundle.snapshot import open_verified_snapshot
from deformserve.export.bundle.staging import stage_directory

__all__ = [
    "MANIFEST_FILE",
    "REFERENCE_CASES_FILE",
    "Artifact",
    "Bundle",
    "BundleError",
    "Manifest",
    "declare_artifacts",
    "open_verified_snapshot",
    "read_manifest",
    "stage_directory",
    "write_manifest",
]
