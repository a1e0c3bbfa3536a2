"""External programs that tests run. The `.ci/install-*` scripts install them."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def find_program(name):
    """Return the path of the program `name`. If it is missing, fail the test in CI and skip it elsewhere."""
    if path := shutil.which(name, path=f"{ROOT}/.tools/programs/bin:{os.environ['PATH']}"):
        return path
    abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
    return abort_test(f"{name} is not installed: run the .ci/install-* scripts")


def run_program(*command, **options):
    """Run `command`, assert that it succeeds, and return its standard output. `options` go to `subprocess.run`."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@contextmanager
def spawn_program(*command, **options):
    """Yield the process of `command`, and kill it on exit. `options` go to `subprocess.Popen`."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
