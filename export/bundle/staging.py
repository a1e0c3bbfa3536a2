"""Replaces a bundle directory only after all of its new files are written."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from deformserve.export.bundle.manifest import MANIFEST_FILE, BundleError, read_manifest


def _check_replaceable(directory: Path) -> None:
    """Raise `BundleError` unless `directory` is absent, is empty or contains only a bundle."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    try:
        bundle_files = {MANIFEST_FILE, *read_manifest(directory).sha256}
    except BundleError:
        raise BundleError(
            f"{directory} exists and is not a bundle, so it was not overwritten: choose another path"
        ) from None
    if other_files := sorted(path.name for path in directory.iterdir() if path.name not in bundle_files):
        raise BundleError(
            f"{directory} contains {other_files[0]}, which is not part of the bundle, so it was not overwritten"
        )


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode and ACL of `source`, and its owner and group if this user is permitted to."""
    source_stat = source.stat()
    shutil.copystat(source, destination)
    os.utime(destination)
    try:
        os.chown(destination, source_stat.st_uid if os.geteuid() == 0 else -1, source_stat.st_gid)
    except PermissionError:
        # The group's permissions must not pass to a different group.
        destination.chmod(stat.S_IMODE(source_stat.st_mode) & ~stat.S_IRWXG)


def _copy_bundle_permissions(source: Path, destination: Path) -> None:
    """Copy the permissions of directory `source` and its files. A new file takes those of the manifest."""
    if (manifest_path := source / MANIFEST_FILE).exists():
        for path in destination.iterdir():
            _copy_permissions(source / path.name if (source / path.name).exists() else manifest_path, path)
    _copy_permissions(source, destination)


@contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces `directory` if the block succeeds.

    Raises:
        BundleError: if `directory` contains anything other than a bundle.
    """
    directory = directory.resolve()
    _check_replaceable(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    # A sibling is on the same file system, so each rename is atomic.
    with tempfile.TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as temporary_directory:
        staging_directory, backup_directory = Path(temporary_directory, "new"), Path(temporary_directory, "old")
        staging_directory.mkdir()
        yield staging_directory
        _check_replaceable(directory)
        try:
            if directory.exists():
                _copy_bundle_permissions(directory, staging_directory)
                directory.rename(backup_directory)
            staging_directory.rename(directory)
        finally:
            if backup_directory.exists() and not directory.exists():
                backup_directory.rename(directory)
