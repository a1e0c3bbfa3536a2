"""Install and run other model servers, each in its own virtual environment, with telemetry disabled."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import httpx
import loky
import psutil

from benchmarks.baseline import export_baseline_onnx
from benchmarks.directories import WORK_DIRECTORY
from tests.support.programs import ROOT, find_free_port
from tests.support.server import wait_until

PEER_VERSIONS = {"mosec": "0.9.8", "bentoml": "1.4.40", "litserve": "0.2.19"}
_SCRIPT_DIRECTORY = Path(__file__).parent / "peers"
_UV = ROOT / ".tools" / "bin" / "uv"


def _install_peer(name):
    """Install the server `name`, and return its environment's interpreter."""
    venv_directory = WORK_DIRECTORY / name
    subprocess.run([_UV, "venv", "--quiet", "--allow-existing", "--python", sys.executable, venv_directory], check=True)
    packages = [
        f"{name}=={PEER_VERSIONS[name]}",
        f"onnxruntime=={version('onnxruntime-gpu')}",
        "msgspec",
        "pillow",
        "uvloop",
        "httptools",
        "python-multipart",
    ]
    subprocess.run([_UV, "pip", "install", "--quiet", "--python", venv_directory, *packages], check=True)
    return venv_directory / "bin" / "python"


@contextmanager
def start_peer_server(name, warmup_body, script=None, model_path=None):
    """Yield the server's URL and process, after it has responded to `warmup_body` with status 200.

    Args:
        name: a key of `PEER_VERSIONS`, or "fastapi", which runs no model and uses this environment.
        script: the server's file in `peers/`, by default `with_<name>.py`.
        model_path: an ONNX file, by default the baseline export.
    """
    port, has_model = find_free_port(), name in PEER_VERSIONS
    environment = os.environ | {
        "PEER_PORT": str(port),
        "PEER_WORKERS": str(loky.cpu_count()),
        "PEER_MODEL": str(model_path or export_baseline_onnx()) if has_model else "",
        "BENTOML_HOME": str(WORK_DIRECTORY / "bentoml-home"),
        "BENTOML_DO_NOT_TRACK": "True",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    url = f"http://127.0.0.1:{port}/detect"
    command = [_install_peer(name) if has_model else sys.executable, script or f"with_{name}.py"]
    server = psutil.Popen(command, cwd=_SCRIPT_DIRECTORY, env=environment, stdout=subprocess.DEVNULL)

    def is_ready():
        assert server.poll() is None, f"{name} exited with status {server.returncode}"
        with suppress(httpx.TransportError):
            headers = {"Content-Type": warmup_body.content_type}
            return httpx.post(url, content=warmup_body.content, headers=headers, timeout=60).status_code == 200

    try:
        wait_until(is_ready)
        yield url, server
    finally:
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()
