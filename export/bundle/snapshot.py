"""A verified copy of a bundle's files, which later changes to its directory cannot affect."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedIOBase
from pathlib import Path

from deformserve.export.bundle.manifest import (
    MANIFEST_FILE,
    REFERENCE_CASES_FILE,
    Bundle,
    BundleError,
    Manifest,
    compute_sha256,
)
from deformserve.export.runtime.target import ExecutionTarget

_COPY_CHUNK_BYTES = 1 << 20


@contextmanager
def open_verified_snapshot(
    directory: Path, manifest: Manifest, targets: Iterable[ExecutionTarget]
) -> Iterator[tuple[Bundle, list[int]]]:
    """Verify the digest of every file, and copy those that `targets` need to anonymous temporary files.

    The kernel frees a copy when its last descriptor is closed, even after a crash.

    Yields:
        The bundle of copies, and their descriptors. Its paths are valid in a child process that inherits them.

    Raises:
        BundleError: if a file is unreadable or corrupt.
    """
    required_files = {REFERENCE_CASES_FILE} | {
        artifact.file for target in targets if (artifact := manifest.find_artifact(target))
    }
    with ExitStack() as copies:
        descriptors = {}
        for name, expected_digest in manifest.sha256.items():
            path = directory / name
            try:
                with path.open("rb") as original:
                    # Hash the copy, because the original can change between two reads.
                    file: BufferedIOBase = original
                    if name in required_files:
                        file = copies.enter_context(tempfile.TemporaryFile())
                        shutil.copyfileobj(original, file, _COPY_CHUNK_BYTES)
                        descriptors[name] = file.fileno()
                    if compute_sha256(file) != expected_digest:
                        raise BundleError(f"{path} is corrupt: its SHA-256 does not match the one in {MANIFEST_FILE}")
            except OSError as error:
                raise BundleError(f"could not read {path} into a temporary file: {error.strerror}") from error
        paths = {name: f"/proc/self/fd/{descriptor}" for name, descriptor in descriptors.items()}
        yield Bundle(manifest, paths), list(descriptors.values())
