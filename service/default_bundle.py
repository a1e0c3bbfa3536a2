"""Resolves the bundle to serve: the configured one, or the default detector, exported once into the user's cache."""

import fcntl
import hashlib
import logging
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deformserve.export.bundle import MANIFEST_FILE, Manifest, read_manifest, stage_directory
from deformserve.export.default import compute_default_bundle_name, declare_default_artifacts
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.export.runtime.target import ExecutionTarget, get_device_type
from deformserve.models.errors import DeformserveError
from deformserve.service.settings import Settings

logger = logging.getLogger(__name__)

_VERSION_PATTERN = "default-" + "[0-9a-f]" * 12


def _remove_stale_exports(version_directory: Path) -> None:
    """Remove abandoned staging directories, and all other versions except the newest, which may be in use."""
    cache_directory = version_directory.parent
    other_versions = sorted(
        set(cache_directory.glob(_VERSION_PATTERN)) - {version_directory}, key=lambda path: path.stat().st_mtime
    )
    staging_directories = *cache_directory.glob(f".{_VERSION_PATTERN}.*"), *version_directory.glob(".*")
    for directory in (*staging_directories, *other_versions[:-1]):
        shutil.rmtree(directory)


def _run_export(directory: Path, targets: list[ExecutionTarget], lock_descriptor: int) -> None:
    """Export in a subprocess, so that this process never imports torch.

    The subprocess inherits `lock_descriptor`, so the cache stays locked even if this process is killed.
    """
    arguments = "-P", "-m", "deformserve.service.default_export", directory, msgspec.json.encode(targets)
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        pass_fds=[lock_descriptor],
    ) as process:
        assert process.stdout is not None
        last_line = ""
        try:
            for line in filter(None, map(str.strip, process.stdout)):
                logger.info("%s", last_line := line)
        except BaseException:
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        reason = last_line
        if process.returncode < 0:
            reason = f"the process was killed by signal {-process.returncode}, possibly because it ran out of memory"
        raise DeformserveError(f"the default detector could not be exported: {reason}")


def _create_cached_bundle(directory: Path, write_bundle: Callable[[int], None]) -> None:
    """Call `write_bundle` with the descriptor of the cache's lock, unless another process writes `directory` first."""
    cache_directory = directory.parents[1]
    cache_directory.mkdir(parents=True, exist_ok=True)
    with (cache_directory / "export.lock").open("a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not (directory / MANIFEST_FILE).exists():
            _remove_stale_exports(directory.parent)
            write_bundle(lock_file.fileno())


def _find_exported_bundle(settings: Settings, gpu: int | None) -> Path:
    targets = list_candidate_targets(declare_default_artifacts(), gpu, settings.runtime, settings.precision)
    target_name = f"{targets[0].runtime}-{targets[0].precision}-{get_device_type(gpu)}"
    directory = settings.cache / compute_default_bundle_name() / target_name
    if not (directory / MANIFEST_FILE).exists():
        logger.info("First start: exporting the default detector to %s", directory)
        _create_cached_bundle(directory, partial(_run_export, directory, targets))
    return directory


def _write_resized_bundle(source_directory: Path, manifest: Manifest, size: int, directory: Path) -> None:
    """Write a bundle that links to the files of `source_directory`, and whose manifest has the input size `size`.

    The default detector's graphs accept any size, and each reference case stores its own resized pixels.
    """
    spec = replace(manifest.spec, input=manifest.spec.input.with_long_side(size))
    with stage_directory(directory) as staging_directory:
        for name in manifest.sha256:
            (staging_directory / name).symlink_to(source_directory / name)
        (staging_directory / MANIFEST_FILE).write_bytes(msgspec.json.encode(replace(manifest, spec=spec, digest="")))


def _find_resized_bundle(source_directory: Path, size: int, cache_directory: Path) -> Path:
    manifest = read_manifest(source_directory)
    if size == manifest.spec.input.long_side:
        return source_directory
    source_key = hashlib.sha256(bytes(source_directory) + manifest.digest.encode()).hexdigest()[:12]
    directory = cache_directory / compute_default_bundle_name() / f"size-{size}-{source_key}"
    if not (directory / MANIFEST_FILE).exists():
        _create_cached_bundle(directory, lambda _: _write_resized_bundle(source_directory, manifest, size, directory))
    return directory


def find_bundle(settings: Settings, gpu: int | None) -> Path:
    """Return `settings.bundle`, or a bundle of the default detector, which is exported to the cache on first use.

    Args:
        settings: Selects the cache directory, the input size, the runtime and the precision.
        gpu: The CUDA index of the device that will run the bundle, or None for the CPU.
    """
    if settings.bundle is not None:
        return settings.bundle
    directory = settings.default_bundle or _find_exported_bundle(settings, gpu)
    if settings.size is None:
        return directory
    return _find_resized_bundle(directory.resolve(), settings.size, settings.cache)
