"""The manifest: a bundle's spec, output schema, artifacts and file digests."""

import hashlib
from collections.abc import Iterable
from importlib import metadata
from io import BufferedIOBase
from pathlib import Path
from typing import Self, get_args

import msgspec
from msgspec import Struct

from deformserve.export.runtime.backends import BACKENDS, FORMATS, BackendName, FormatName, Precision
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.errors import DeformserveError
from deformserve.models.geometry import DeformableLayer
from deformserve.models.migrations import BUNDLE_FORMAT_VERSION, VersionHeader, migrate_manifest
from deformserve.models.outputs import OutputSchema
from deformserve.models.spec import DetectorSpec

MANIFEST_FILE = "manifest.json"
REFERENCE_CASES_FILE = "probes.npz"


class BundleError(DeformserveError):
    """A bundle is missing, corrupt or in a later format, or its path cannot be overwritten."""


# Each `rename` keeps the key that manifests store and that `inspect --json` prints.
class Artifact(Struct, frozen=True, rename={"format": "runtime", "min_version": "least_version"}):
    """One exported model file."""

    file: str
    format: FormatName
    precisions: tuple[Precision, ...]
    min_version: str
    """The minimum version of the library of the format's own backend."""
    may_saturate: bool = False
    """Whether the products of two adjacent int8 weights can overflow the 16-bit sums of AVX2 without VNNI."""
    parity: dict[str, tuple[float, float]] = {}
    """The worst error and its limit in the export's parity check, by tolerance class."""
    excluded_backends: tuple[BackendName, ...] = ()
    """The backends of its format on which it can give a wrong result that the parity check does not reveal."""
    checked_precisions: tuple[Precision, ...] = ()
    """The reduced precisions whose accuracy is known to be close to that of fp32. `auto` selects no others."""
    ap_losses: dict[Precision, float] = {}
    """The estimated loss against fp32, in AP points, of each precision that was measured on the user's images."""

    def supports(self, target: ExecutionTarget) -> bool:
        """Return whether this file runs on the backend and at the precision of `target`."""
        backend = BACKENDS[target.runtime]
        file_precision = backend.source_precisions.get(target.precision, target.precision)
        is_readable = self.format == backend.format and target.runtime not in self.excluded_backends
        return is_readable and file_precision in self.precisions

    def list_reduced_precisions(self) -> list[Precision]:
        """Return the precisions other than fp32 at which some backend runs this file, fastest first."""
        return [
            precision
            for precision in get_args(Precision)
            if precision != "fp32" and any(self.supports(ExecutionTarget(name, precision)) for name in BACKENDS)
        ]


def declare_artifacts(format_name: FormatName) -> list[Artifact]:
    """Return the artifacts of a format, with no measurements."""
    export_format, library = FORMATS[format_name], BACKENDS[format_name].library
    min_version = export_format.min_version or ".".join(metadata.version(library).split(".")[:2])
    return [Artifact(file, format_name, precisions, min_version) for file, precisions in export_format.files.items()]


class Manifest(VersionHeader, frozen=True, omit_defaults=True, rename={"artifacts": "graphs"}):
    spec: DetectorSpec
    output_schema: OutputSchema
    artifacts: tuple[Artifact, ...]
    sha256: dict[str, str]
    """Hexadecimal digests by file name."""
    digest: str = ""
    """The SHA-256 of the stored JSON without whitespace, which identifies the model. It is computed on read."""

    @property
    def layers(self) -> tuple[DeformableLayer, ...]:
        return self.output_schema.layers

    def find_artifact(self, target: ExecutionTarget) -> Artifact | None:
        """Return the artifact that supports `target`, or None."""
        return next((artifact for artifact in self.artifacts if artifact.supports(target)), None)


class Bundle(Struct, frozen=True):
    manifest: Manifest
    paths: dict[str, str]
    """The path of each file, by its name in the manifest."""

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Refer to the files in `directory` without verifying them. The service uses `open_verified_snapshot`."""
        manifest = read_manifest(directory)
        return cls(manifest, {name: str(directory / name) for name in manifest.sha256})


def compute_sha256(file: BufferedIOBase) -> str:
    """Return the hexadecimal digest of all of `file`, regardless of its position."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(directory: Path) -> Manifest:
    """Read a bundle's manifest, in the current format or any earlier one.

    Raises:
        BundleError: if it is missing, corrupt or in a later format.
    """
    try:
        text = (directory / MANIFEST_FILE).read_bytes()
        if (version := msgspec.json.decode(text, type=VersionHeader).format_version) > BUNDLE_FORMAT_VERSION:
            raise BundleError(
                f"{directory} has bundle format {version}; the latest supported format is {BUNDLE_FORMAT_VERSION},"
                " so upgrade deformserve"
            )
        fields = msgspec.json.decode(text)
        migrate_manifest(fields)
        fields["digest"] = hashlib.sha256(msgspec.json.format(text, indent=-1)).hexdigest()
        return msgspec.convert(fields, Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise BundleError(
            f"{directory} is not a bundle: it has no {MANIFEST_FILE}. Create a bundle with `deformserve export`"
        ) from None
    except (OSError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise BundleError(f"{directory / MANIFEST_FILE} is unreadable or corrupt: {error}") from error


def write_manifest(
    directory: Path, spec: DetectorSpec, output_schema: OutputSchema, artifacts: Iterable[Artifact]
) -> Bundle:
    """Write the manifest of the reference cases and `artifacts` in `directory`, and return the bundle."""
    artifacts, digests = tuple(artifacts), {}
    for name in (REFERENCE_CASES_FILE, *(artifact.file for artifact in artifacts)):
        with (directory / name).open("rb") as file:
            digests[name] = compute_sha256(file)
    manifest = Manifest(BUNDLE_FORMAT_VERSION, spec, output_schema, artifacts, digests)
    (directory / MANIFEST_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    return Bundle.from_directory(directory)
