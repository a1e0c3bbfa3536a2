"""The tiny detector's fixtures, which the conftest.py files of tests/ and benchmarks/tests/ both import."""

import fcntl

import pytest

from deformserve.models.checkpoint import save_checkpoint
from tests.support.server import run_cli
from tests.support.tiny import build_tiny_detector


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "tiny.safetensors"
    save_checkpoint(build_tiny_detector(), path)
    return path


@pytest.fixture(scope="session")
def run_directory(tmp_path_factory, worker_id):
    """Return a temporary directory that all pytest-xdist workers share."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


@pytest.fixture(scope="session")
def export_once(run_directory):
    """Return a function that returns the bundle `name`, and exports it with `arguments` if no worker has done so."""

    def export_bundle(name, *arguments):
        directory = run_directory / "bundles" / name
        with (run_directory / f"{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not directory.exists():
                process = run_cli("export", *arguments, "-o", directory)
                assert process.returncode == 0, process.stderr
        return directory

    return export_bundle


@pytest.fixture(scope="session")
def bundle(checkpoint, export_once):
    return export_once("tiny", checkpoint)
