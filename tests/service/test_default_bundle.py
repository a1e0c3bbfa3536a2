"""The export on a first start, and interrupted exports."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from deformserve.client.local import LocalDetector
from deformserve.export.bundle import read_manifest
from deformserve.export.default import compute_default_bundle_name
from deformserve.models.errors import DeformserveError
from deformserve.service.default_bundle import find_bundle
from deformserve.service.settings import read_settings
from tests.support.images import make_encoded_image
from tests.support.server import COMMAND, Service, build_environment, run_cli, spawn_server_process, wait_until

PATCH_DEFAULT_DETECTOR = """
import sys
if "deformserve.service.default_export" in sys.orig_argv:
    from deformserve.models.checkpoint import load_checkpoint
    from deformserve.models.importers import default
    default.load_default_detector = lambda: load_checkpoint({checkpoint!r})
"""


@pytest.fixture
def spawn_default_server(checkpoint, tmp_path, monkeypatch):
    """A function that starts `serve` on an empty cache, with the tiny checkpoint as the default detector."""
    (tmp_path / "sitecustomize.py").write_text(PATCH_DEFAULT_DETECTOR.format(checkpoint=str(checkpoint)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    defaults = {"cache": tmp_path / "cache", "device": "cpu", "workers": 1, "runtime": "torchscript"}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(spawn_server_process(**defaults | settings))


def list_staged_files(directory):
    return list(directory.glob("**/.*/new/*"))


def test_default_bundle_is_exported_once_even_if_the_exporting_server_is_killed(spawn_default_server, tmp_path):
    first_process, _ = spawn_default_server()
    wait_until(lambda: list_staged_files(tmp_path / "cache"))
    other_servers = [spawn_default_server(), spawn_default_server(size=96)]
    first_process.kill()
    sizes = []
    for service in (Service(process, log) for process, log in other_servers):
        service.wait_for_log("Ready on")
        with service.client:
            sizes.append(service.client.get("/v1/models").json()["models"][0]["size"])
    assert sizes[0] != sizes[1] == 96
    assert {path.name for path in (tmp_path / "cache").iterdir()} == {compute_default_bundle_name(), "export.lock"}
    resized_name, exported_name = sorted(path.name for path in (tmp_path / "cache").glob("*/*"))
    assert (resized_name.startswith("size-96-"), exported_name) == (True, "torchscript-fp32-cpu")
    assert sum("Wrote" in os.pread(log.fileno(), 1 << 20, 0).decode() for _, log in other_servers) <= 1


def test_default_export_leaves_no_process_or_bundle_after_sigterm(spawn_default_server, tmp_path):
    process, _ = spawn_default_server()
    wait_until(lambda: list_staged_files(tmp_path / "cache"))
    (export_process,) = psutil.Process(process.pid).children()
    process.terminate()
    assert (process.wait(60), export_process.is_running()) == (0, False)
    assert {path.name for path in (tmp_path / "cache").rglob("*")} == {compute_default_bundle_name(), "export.lock"}


def test_default_export_falls_back_to_the_next_backend(spawn_default_server, tmp_path):
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write('import onnxruntime\nonnxruntime.InferenceSession.run = None\nsys.modules["openvino"] = None\n')
    service = Service(*spawn_default_server(runtime="auto", precision="fp32"))
    with service.client:
        service.wait_for_log("runs pt2 fp32 on cpu")
    assert "Skipping onnx fp32 on cpu" in service.read_log()
    file_names = {path.name for path in (tmp_path / "cache").glob("*/*/model*")}
    assert file_names == {"model.onnx", "model.pt2"}


def test_default_export_removes_other_versions_except_the_newest(spawn_default_server, tmp_path):
    for age, name in enumerate(["default-bbbbbbbbbbbb", "default-aaaaaaaaaaaa", "notes"]):
        (tmp_path / "cache" / name).mkdir(parents=True)
        os.utime(tmp_path / "cache" / name, (1000 - age, 1000 - age))
    spawn_default_server()
    wait_until(lambda: list_staged_files(tmp_path / "cache"))
    expected = {compute_default_bundle_name(), "default-bbbbbbbbbbbb", "notes", "export.lock"}
    assert {path.name for path in (tmp_path / "cache").iterdir()} == expected


def test_size_changes_only_the_input_spec_of_a_prebuilt_default_bundle(bundle, tmp_path):
    def find_resized_bundle(size):
        return find_bundle(read_settings(default_bundle=bundle, cache=tmp_path, size=size), gpu=None)

    original, resized = read_manifest(bundle), read_manifest(find_resized_bundle(224))
    assert resized.spec.input == original.spec.input.with_long_side(224)
    assert (resized.sha256, resized.artifacts) == (original.sha256, original.artifacts)
    assert resized.digest != original.digest
    assert find_resized_bundle(224) == find_resized_bundle(224) != find_resized_bundle(256)
    assert find_resized_bundle(None) == find_resized_bundle(original.spec.input.long_side) == bundle


def test_detect_and_local_detector_run_at_the_requested_size(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("DEFORMSERVE_DEFAULT_BUNDLE", str(bundle))
    monkeypatch.setenv("DEFORMSERVE_CACHE", str(tmp_path))
    (image_path := tmp_path / "image.png").write_bytes(make_encoded_image())
    scores = {}
    for size in (None, 224):
        with LocalDetector(size=size, device="cpu", precision="fp32") as detector:
            scores[size] = [detection.score for detection in detector.detect(image_path, threshold=0).detections]
    process = run_cli("detect", image_path, "--size", 224, "--threshold", 0, device="cpu", precision="fp32", workers=1)
    actual = [detection["score"] for detection in json.loads(process.stdout)["detections"]]
    assert actual == pytest.approx(scores[224], abs=2e-4)
    assert actual != pytest.approx(scores[None], abs=2e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"size": "large"}, "is 'large': .*integer"),
        ({"size": 31}, "is 31: .*32"),
        ({"size": 4097}, "is 4097: .*4096"),
        ({"size": 800, "bundle": "mine"}, "is 800: it applies only to the default detector, and bundle is mine"),
    ],
)
def test_read_settings_rejects_invalid_size(overrides, message):
    with pytest.raises(DeformserveError, match=rf"size \(DEFORMSERVE_SIZE\) {message}"):
        read_settings(**overrides)


def spawn_export(checkpoint, directory, *command_prefix, **options):
    command = [*command_prefix, *COMMAND, "export", checkpoint, "-o", directory, "--format", "torchscript"]
    return subprocess.Popen(command, env=build_environment(), stderr=subprocess.PIPE, text=True, **options)


def test_export_preserves_the_old_bundle_if_killed(checkpoint, bundle, tmp_path):
    old_bundle = Path(shutil.copytree(bundle, tmp_path / "bundle"))
    with spawn_export(checkpoint, old_bundle, start_new_session=True) as process:
        wait_until(lambda: list_staged_files(tmp_path))
        os.killpg(process.pid, signal.SIGKILL)
    assert {path.name: path.read_bytes() for path in old_bundle.iterdir()} == {
        path.name: path.read_bytes() for path in bundle.iterdir()
    }


SMALL_DISK_SCRIPT = """
disk=$1 size=$2 bundle=$3; shift 3
mount -t tmpfs -o size=$size none "$disk" && cp -r "$bundle" "$disk/bundle" || exit 99
"$@"; status=$?
diff -r "$bundle" "$disk/bundle" >&2 && [ "$(ls -A "$disk")" = bundle ] && exit $status || exit 98
"""


@pytest.mark.parametrize("files_that_fit", [[], ["probes.npz"]], ids=["reference_cases", "artifact"])
def test_export_preserves_the_old_bundle_and_reports_a_full_disk(checkpoint, bundle, tmp_path, files_that_fit):
    unshare_command = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("unprivileged user namespaces are not available, so a tmpfs cannot be mounted")
    disk_bytes = (
        sum(path.stat().st_size for path in [*bundle.iterdir(), *map(bundle.joinpath, files_that_fit)]) + 200_000
    )
    command_prefix = [*unshare_command, "sh", "-c", SMALL_DISK_SCRIPT, "sh", tmp_path, str(disk_bytes), bundle]
    with spawn_export(checkpoint, tmp_path / "bundle", *command_prefix) as process:
        stderr = process.communicate()[1]
    assert (process.returncode, "No space left" in stderr, "Traceback" in stderr) == (1, True, False), stderr
    assert ("Exporting TorchScript" in stderr) == bool(files_that_fit)
