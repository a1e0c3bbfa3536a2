"""Startup, shutdown and worker restarts, with real processes, sockets and signals."""

import shutil
import signal

import psutil
import pytest
import torch

from deformserve.service.engine.placement import compute_placements
from deformserve.service.settings import Settings
from tests.support.images import make_encoded_image
from tests.support.server import (
    create_thread_pool,
    hold_requests,
    open_connection,
    run_cli,
    send_request_headers,
    start_cpu_server,
    start_server,
    wait_until,
)


@pytest.fixture
def clients():
    with create_thread_pool() as thread_pool:
        yield thread_pool


def test_server_delays_readiness_and_early_requests_until_workers_start(bundle, clients):
    with start_server(bundle, ready=False, device="cpu", runtime="torchscript", workers=2) as service:
        early_request = clients.submit(service.detect, make_encoded_image())
        assert service.client.get("/healthz").status_code == 200
        assert service.client.get("/readyz").json()["error"]["message"] == "the workers are starting"
        wait_until(lambda: service.client.get("/readyz").status_code == 200)
        assert (service.get_metric("workers_live"), early_request.result().status_code) == (2, 200)


def test_worker_group_retries_jobs_of_killed_worker_on_the_original_bundle(bundle, tmp_path, clients):
    with start_server(shutil.copytree(bundle, tmp_path / "copy"), workers=1, max_batch=1) as service:
        expected = [service.detect_one(make_encoded_image(seed)) for seed in range(8)]
        for path in (tmp_path / "copy").iterdir():
            path.write_bytes(b"overwritten")
        worker, pending_requests = hold_requests(service, clients, 8)
        worker.kill()
        assert [request.result() for request in pending_requests] == expected
        metric_names = "worker_restarts_total", "workers_live", "images_total"
        assert [service.get_metric(name) for name in metric_names] == [1, 1, 16]


def test_watchdog_restarts_worker_after_heartbeat_timeout(bundle, clients):
    with start_cpu_server(bundle, heartbeat_timeout=3) as service:
        worker, (request,) = hold_requests(service, clients, 1)
        assert request.result()["width"] == 160
        assert not worker.is_running()
        # An idle worker's hang is detected too.
        service.list_workers()[0].suspend()
        wait_until(lambda: service.get_metric("worker_restarts_total") == 2)


def test_scheduler_skips_the_job_of_a_disconnected_client(bundle, clients):
    # uvicorn stops reading from a connection after a chunk of over 64 kB.
    image = make_encoded_image().ljust(66_000, b"\0")
    with start_cpu_server(bundle) as service:
        inflight_count = compute_placements(Settings(device="cpu", workers=1))[0].max_inflight_jobs
        worker, pending_requests = hold_requests(service, clients, inflight_count)
        with send_request_headers(service, len(image)) as connection:
            # While the API process is suspended, the body accumulates into one chunk.
            service.process.send_signal(signal.SIGSTOP)
            connection.sendall(image)
            service.process.send_signal(signal.SIGCONT)
            wait_until(lambda: service.get_metric("queue_depth") == inflight_count + 1)
        wait_until(lambda: service.get_metric("requests_total", status="499") == 1)
        worker.resume()
        assert [request.result()["width"] for request in pending_requests] == [160] * inflight_count
        service.detect_one(make_encoded_image())
        assert service.get_metric("batch_size_sum") == inflight_count + 1


def test_server_fails_readiness_drains_requests_and_exits_on_sigterm(bundle, clients):
    with start_cpu_server(bundle) as service:
        worker, pending_requests = hold_requests(service, clients, 6)
        for process in (service.process, worker):
            process.send_signal(signal.SIGTERM)
        service.wait_for_log("Stopping")
        assert service.client.get("/readyz").json()["error"]["message"] == "the service is stopping"
        # A load balancer sends requests until it sees the readiness check fail.
        late_request = clients.submit(service.detect, make_encoded_image())

        def is_listener_closed():
            try:
                open_connection(service).close()
            except ConnectionError:
                return True

        wait_until(is_listener_closed)
        worker.resume()
        assert (late_request.result().status_code, late_request.result().headers["connection"]) == (200, "close")
        assert [request.result()["width"] for request in pending_requests] == [160] * 6
        assert service.process.wait(60) == 0
        assert not worker.is_running()


def test_server_skips_drain_delay_on_sigint(bundle):
    with start_cpu_server(bundle, drain_delay=600) as service:
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(60) == 0


def test_worker_exits_with_killed_api_process_even_if_suspended(bundle):
    with start_cpu_server(bundle) as service:
        (worker,) = service.list_workers()
        assert not any("libtorch" in library.path for library in worker.memory_maps())
        worker.suspend()

    def has_worker_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(has_worker_exited, 30)


def test_serve_reports_startup_errors_without_traceback(bundle, service, tmp_path):
    device, device_reason = (
        ("cuda:99", "the highest GPU index is") if torch.cuda.is_available() else ("cuda", "NVIDIA driver")
    )
    for arguments, settings, reason in [
        ([bundle, "--device", device], {}, device_reason),
        ([bundle, "--device", "gpu"], {}, "expected auto, cpu, cuda"),
        ([bundle, "--port", 0, "--precision", "int8"], {}, "available targets"),
        ([tmp_path, "--port", 0], {}, "is not a bundle"),
        ([bundle], {"http_port": service.client.base_url.port}, "already in use"),
        ([bundle], {"workers": "many"}, "DEFORMSERVE_WORKERS"),
    ]:
        process = run_cli("serve", *arguments, **settings, port="tcp://set-by-kubernetes:80")
        assert (process.returncode, reason in process.stderr, "Traceback" in process.stderr) == (1, True, False), reason
