"""Reloading the bundle on SIGHUP."""

import os
import pty
import shutil
import signal
import subprocess
import threading

import psutil
import pytest

from deformserve.export.bundle import read_manifest
from tests.support.bundles import copy_with_labels, corrupt_reference_outputs
from tests.support.images import make_encoded_image
from tests.support.server import (
    COMMAND,
    build_environment,
    create_thread_pool,
    hold_requests,
    start_cpu_server,
    wait_until,
)


@pytest.fixture
def bundle_link(bundle, tmp_path):
    """The symlink to serve, and a function that sets its target."""
    link = tmp_path / "served"

    def set_link_target(directory):
        link.unlink(missing_ok=True)
        link.symlink_to(directory)

    set_link_target(bundle)
    return link, set_link_target


def reload_and_wait(service, outcome="succeeded"):
    initial_count = service.get_metric("reloads_total", outcome=outcome)
    service.process.send_signal(signal.SIGHUP)
    wait_until(lambda: service.get_metric("reloads_total", outcome=outcome) > initial_count)


def test_reload_under_load_fails_no_request_and_reports_matching_digests(bundle, bundle_link, tmp_path):
    link, set_link_target = bundle_link
    other_bundle = copy_with_labels(bundle, tmp_path / "other", "other")
    labels = {manifest.digest: set(manifest.spec.labels) for manifest in map(read_manifest, (bundle, other_bundle))}
    seen_digests, stop_event = set(), threading.Event()
    with start_cpu_server(link) as service, create_thread_pool() as executor:

        def send_until_stopped():
            while not stop_event.is_set():
                body = service.detect(files=[("file", make_encoded_image())] * 5, threshold=0).json()
                actual_labels = {detection["label"] for result in body["results"] for detection in result["detections"]}
                assert actual_labels and actual_labels <= labels[body["digest"]]
                assert service.client.get("/readyz").status_code == 200
                seen_digests.add(body["digest"])

        futures = [executor.submit(send_until_stopped) for _ in range(3)]
        try:
            for directory in (other_bundle, bundle, other_bundle):
                set_link_target(directory)
                reload_and_wait(service)
                assert service.detect(make_encoded_image()).json()["digest"] == read_manifest(directory).digest
        finally:
            stop_event.set()
        for future in futures:
            future.result()
        assert seen_digests == set(labels)
        wait_until(lambda: len(service.list_workers()) == 1)
        assert service.client.get("/v1/models").json()["models"][0]["name"] == "other"
        assert read_manifest(bundle).digest not in service.client.get("/metrics").text
        assert service.get_metric("worker_restarts_total") == 0


def test_reload_drains_old_model_even_if_its_worker_dies(bundle, bundle_link, tmp_path):
    link, set_link_target = bundle_link
    with start_cpu_server(link, heartbeat_timeout=600) as service, create_thread_pool() as executor:
        expected = [service.detect_one(make_encoded_image(seed)) for seed in range(10)]
        descriptors = psutil.Process(service.process.pid).open_files()
        worker, pending = hold_requests(service, executor, 10)
        set_link_target(copy_with_labels(bundle, tmp_path / "other", "other"))
        reload_and_wait(service)
        assert service.detect(make_encoded_image()).json()["model"] == "other"
        assert service.get_metric("queue_depth") == 10
        worker.kill()
        assert [future.result() for future in pending] == expected
        wait_until(lambda: len(service.list_workers()) == 1)
        wait_until(lambda: len(psutil.Process(service.process.pid).open_files()) == len(descriptors))


def test_reload_of_invalid_bundle_keeps_old_model_serving(bundle, bundle_link, tmp_path):
    link, set_link_target = bundle_link
    corrupt_bundle = shutil.copytree(bundle, tmp_path / "corrupt")
    (corrupt_bundle / "model.onnx").write_bytes(b"half")
    with start_cpu_server(link, runtime="onnx") as service:
        expected, workers = service.detect(make_encoded_image()).json(), service.list_workers()
        for directory, reason in [
            (tmp_path / "absent", "is not a bundle"),
            (corrupt_bundle, "model.onnx is corrupt"),
            (corrupt_reference_outputs(bundle, tmp_path / "wrong"), "differs from the model"),
        ]:
            set_link_target(directory)
            reload_and_wait(service, "failed")
            service.wait_for_log(f"The reload failed.*{reason}")
            assert (service.detect(make_encoded_image()).json(), service.get_metric("ready")) == (expected, 1)
        wait_until(lambda: service.list_workers() == workers)
        assert (service.get_metric("last_reload_failed"), "Traceback" in service.read_log()) == (1, False)
        set_link_target(bundle)
        reload_and_wait(service)
        assert service.get_metric("last_reload_failed") == 0


def test_server_handles_signals_during_start_and_reload(bundle):
    with start_cpu_server(bundle, ready=False, drain_delay=0) as service:
        service.process.send_signal(signal.SIGHUP)
        service.wait_for_log("Reloaded")
        (old_worker,) = wait_until(lambda: len(workers := service.list_workers()) == 1 and workers)
        service.process.send_signal(signal.SIGHUP)
        all_workers = wait_until(lambda: (workers := service.list_workers()) != [old_worker] and workers)
        service.process.terminate()
        assert service.process.wait(60) == 0
        assert not any(worker.is_running() for worker in all_workers)
        assert "Traceback" not in service.read_log()


def test_server_logs_text_to_terminal_and_stops_when_it_closes(bundle):
    parent_fd, child_fd = pty.openpty()
    command = ["setsid", "--ctty", *COMMAND, "serve", bundle, "--port", "0", "--device", "cpu", "--workers", "1"]
    process = subprocess.Popen(command, env=build_environment(), stdin=child_fd, stdout=child_fd, stderr=child_fd)
    try:
        os.close(child_fd)
        with open(parent_fd) as terminal_output:  # noqa: PTH123
            assert " INFO [" in next(line for line in terminal_output if "Ready on" in line)
        assert process.wait(60) == 0
    finally:
        process.kill()
