"""Clean installations by each method: `make test-installs`. They download gigabytes, so `make test` excludes them.

They need no Docker engine: bubblewrap runs the Dockerfile's commands with the image's paths.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.images import make_encoded_image
from tests.support.programs import ROOT, find_free_port, find_program, run_program, spawn_program
from tests.support.server import wait_until

DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", " ")
FINAL_STAGE = DOCKERFILE.rpartition("\nFROM ")[2]
# This interpreter substitutes for the base image's.
PYTHON_PREFIX = Path(sys.base_prefix).resolve()
SYSTEM_PATH = f"{PYTHON_PREFIX}/bin:/usr/local/bin:/usr/bin:/bin"
# Under root, subprocesses run as the image's unprivileged user.
USER_OPTIONS = {"user": 10001, "group": 10001, "extra_groups": []} if os.geteuid() == 0 else {}


@pytest.fixture
def directory():
    """Unlike `tmp_path`, this directory is accessible to other users and is deleted after the test."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


def read_instruction(pattern):
    """Return the arguments of the final stage's first instruction that matches `pattern`."""
    return re.search(rf"^{pattern} +(.*)", FINAL_STAGE, re.MULTILINE)[1]


def copy_build_context(directory):
    """Copy the files that .dockerignore includes to `directory`, and return it."""
    included_paths = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for name in run_program("git", "ls-files", *included_paths, cwd=ROOT).splitlines():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    return directory


def build_sandbox_command(*options):
    """Return a bubblewrap command with `options` that mounts only the host's system directories, read-only."""
    system_paths = [path for path in ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/sys") if Path(path).exists()]
    binds = [argument for path in (*system_paths, PYTHON_PREFIX) for argument in ("--ro-bind", path, path)]
    devices = "--dev", "/dev", "--size", 64 << 20, "--tmpfs", "/dev/shm", "--proc", "/proc"
    return find_program("bwrap"), "--unshare-pid", "--die-with-parent", *binds, *devices, *options, "--remount-ro", "/"


def build_image(directory, device):
    for name in ("image", "scratch", "volume", "bundles"):
        (directory / name).mkdir()
        (directory / name).chmod(0o777)
    mounts = ["--ro-bind", copy_build_context(directory / "context"), "/src", "--chdir", "/src"]
    mounts += ["--bind", directory / "image", "/opt/deformserve", "--bind", directory / "scratch", "/tmp"]
    if wheel := os.environ.get("CPU_TORCH"):
        mounts += ["--ro-bind", wheel, wheel]
    environment = os.environ | {"PATH": SYSTEM_PATH, "HOME": "/tmp", "USER": "builder", "DEVICE": device}
    steps = re.findall(r"^RUN .*? (sh docker/install.sh .*)", DOCKERFILE, re.MULTILINE)
    assert len(steps) == 3
    for step in steps:
        run_program(*build_sandbox_command(*mounts), "sh", "-c", step, env=environment, **USER_OPTIONS)


def is_cuda_library(path):
    return re.search(r"cuda|libcu[a-z]+\.so|libnv|nccl|libtriton", path.name) and ".so" in path.name


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_docker_image_serves_default_and_exported_bundles(directory, device, checkpoint):
    build_image(directory, device)
    assert any(map(is_cuda_library, (directory / "image").rglob("*"))) == (device == "gpu")
    print("Size:", run_program("du", "-sh", directory / "image"))

    assignments = read_instruction("ENV").replace("$PATH", SYSTEM_PATH).split()
    options = {"env": dict(assignment.split("=") for assignment in assignments), **USER_OPTIONS}
    mounts = ["--ro-bind", directory / "image", "/opt/deformserve", "--bind", directory / "bundles", "/bundles"]
    mounts += ["--bind", directory / "volume", read_instruction("VOLUME")]
    mounts += ["--chdir", read_instruction("WORKDIR"), "--unshare-net", "--as-pid-1"]
    entrypoint, command = (json.loads(read_instruction(name)) for name in ("ENTRYPOINT", "CMD"))
    health_check = shlex.join(json.loads(read_instruction("HEALTHCHECK .*? CMD")))
    # The sandbox has its own network namespace, so the client runs inside it.
    client_command = "curl --fail --silent --data-binary @/tmp/input.png 'localhost:8000/v1/detect?overlay=true'"
    script = f'(until {health_check} >/dev/null 2>&1; do sleep 1; done; {client_command}; echo) & exec "$@"'
    (directory / "volume" / "input.png").write_bytes(make_encoded_image())

    def check_server(model_name):
        sandbox_command = *build_sandbox_command(*mounts), "sh", "-c", script, "sh", *entrypoint, *command
        with spawn_program(*sandbox_command, stdout=subprocess.PIPE, **options) as sandbox:
            assert json.loads(sandbox.stdout.readline())["model"] == model_name
            (server,) = psutil.Process(sandbox.pid).children()
            server.terminate()
            assert sandbox.wait(60) == 0

    check_server("default")
    options["env"]["DEFORMSERVE_SIZE"] = "800"
    check_server("default")
    del options["env"]["DEFORMSERVE_SIZE"]
    shutil.copyfile(checkpoint, directory / "bundles" / "custom.safetensors")
    run_program(*build_sandbox_command(*mounts), *entrypoint, "export", "custom.safetensors", "-o", "custom", **options)
    options["env"]["DEFORMSERVE_BUNDLE"] = "custom"
    check_server("tiny")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_ignores_same_named_packages_in_working_directory(directory, source):
    """The package is built from the last commit, not from the working tree."""
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        run_program("git", "clone", ROOT, directory / "clone")
        run_program(ROOT / ".tools" / "bin" / "uv", "build", "--out-dir", directory, directory / "clone")
        shutil.rmtree(directory / "clone")
        (requirement,) = directory.glob("*.whl")
    run_program(sys.executable, "-m", "venv", directory / "venv")
    run_program(directory / "venv" / "bin" / "pip", "install", requirement)
    for name in ("models", "export", "service", "cli", "client"):
        (directory / "work" / name).mkdir(parents=True)
        (directory / "work" / name / "__init__.py").write_text(
            "raise SystemExit('a package in the working directory was imported')"
        )

    port = find_free_port()
    environment = os.environ | {"DEFORMSERVE_CACHE": str(directory / "cache"), "PYTHONPATH": "."}
    command = directory / "venv" / "bin" / "deformserve", "serve", "--port", port
    with (
        spawn_program(*command, cwd=directory / "work", env=environment) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as client,
    ):
        wait_until(lambda: server.poll() is not None or psutil.Process(server.pid).net_connections("tcp"), 900)
        assert client.post("/v1/detect?overlay=true", content=make_encoded_image()).json()["model"] == "default"
        for page in ("/", "/docs"):
            assets = re.findall(r'<(?:script|link)[^>]* (?:src|href)="([^"]+)"', client.get(page).text)
            assert {client.get(asset).status_code for asset in assets} == {200}
        server.terminate()
        assert server.wait(60) == 0
