"""Release 0.2.1 as a baseline. It is read from the git history, and runs on this environment's libraries."""

import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

from benchmarks.directories import PROJECT_DIRECTORY, WORK_DIRECTORY

RELEASE_NAME = "0.2.1"
_COMMIT = "930bd64"
_PACKAGES = "cli", "client", "export", "models", "service"


def build_release_environment():
    """Return the environment variables under which `python -P` imports `deformserve` from the release."""
    source_directory = WORK_DIRECTORY / f"release-{RELEASE_NAME}"
    if not source_directory.exists():
        WORK_DIRECTORY.mkdir(exist_ok=True)
        staging_directory = Path(tempfile.mkdtemp(dir=WORK_DIRECTORY))
        archive_path = staging_directory / "source.tar"
        command = ["git", "archive", "--prefix=deformserve/", "-o", archive_path, _COMMIT, *_PACKAGES]
        subprocess.run(command, cwd=PROJECT_DIRECTORY, check=True)
        with tarfile.open(archive_path) as archive:
            archive.extractall(staging_directory, filter="data")
        staging_directory.rename(source_directory)
    return os.environ | {"PYTHONPATH": str(source_directory)}
