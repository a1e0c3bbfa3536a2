"""Model and device faults, injected into real workers."""

import time
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from tests.support.images import encode_image, make_encoded_image
from tests.support.programs import ROOT
from tests.support.server import create_thread_pool, start_cpu_server, wait_until


@pytest.fixture
def start_faulty_server(bundle, tmp_path, monkeypatch):
    """A context manager that starts a service, and yields it with a function that sets the active fault."""
    (fault_file := tmp_path / "fault").write_text("")
    monkeypatch.setenv("FAULT_FILE", str(fault_file))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/faults"))

    @contextmanager
    def start_service(runtime="onnx", **settings):
        with start_cpu_server(bundle, runtime=runtime, precision="fp32", **settings) as service:
            yield service, fault_file.write_text

    return start_service


def list_boxes(results):
    return [[detection["box"] for detection in result["detections"]] for result in results]


@pytest.mark.parametrize("runtime", ["onnx", "torchscript"])
def test_pipeline_splits_batch_and_lowers_limit_on_out_of_memory(start_faulty_server, runtime):
    with start_faulty_server(runtime, max_batch=16) as (service, set_fault):
        expected = [service.detect_one(make_encoded_image(seed), threshold=0) for seed in range(8)] * 12
        files = [("file", ("", make_encoded_image(seed))) for seed in range(8)] * 12

        def detect_and_count_oom_errors():
            results = service.detect(files=files, threshold=0).json()["results"]
            np.testing.assert_allclose(list_boxes(results), list_boxes(expected), atol=0.1)
            return service.get_metric("out_of_memory_total")

        set_fault("memory 2")
        # Batch sizes depend on timing, so the limit may need several requests to reach its final value.
        wait_until(lambda: detect_and_count_oom_errors() and "the limit is now 2" in service.read_log())
        assert detect_and_count_oom_errors() == detect_and_count_oom_errors()
        assert service.get_metric("batch_size_bucket", le="2.0") == service.get_metric("batch_size_count")
        assert service.get_metric("batch_size_sum") == service.get_metric("images_total")
        assert service.get_metric("worker_restarts_total") == 0


def test_worker_restarts_if_one_image_does_not_fit_in_memory(start_faulty_server):
    with create_thread_pool() as clients, start_faulty_server() as (service, set_fault):
        set_fault("memory 0")
        pending_request = clients.submit(service.detect_one, make_encoded_image())
        wait_until(lambda: service.get_metric("worker_restarts_total") == 1)
        assert service.get_metric("out_of_memory_total") == 1
        set_fault("")
        assert pending_request.result()["width"] == 160


@pytest.mark.parametrize("runtime", ["onnx", "torchscript"])
def test_worker_restarts_and_readyz_returns_503_on_sticky_cuda_error(start_faulty_server, runtime):
    with create_thread_pool() as clients, start_faulty_server(runtime) as (service, set_fault):
        expected = service.detect_one(make_encoded_image())
        set_fault("sticky")
        pending_request = clients.submit(service.detect_one, make_encoded_image())
        # The fault is still active, so the replacement fails its parity check.
        wait_until(lambda: "illegal memory access" in service.client.get("/readyz").text)
        response = service.client.get("/readyz")
        assert (response.status_code, "/src/" in response.text) == (503, False)
        assert [service.get_metric(name) for name in ("ready", "workers_live", "worker_restarts_total")] == [0, 0, 1]
        assert service.client.get("/healthz").status_code == 200
        set_fault("")
        assert pending_request.result() == expected
        assert service.client.get("/readyz").status_code == 200


def test_worker_group_backs_off_after_failed_restarts(start_faulty_server):
    with start_faulty_server() as (service, set_fault):
        set_fault("sticky")
        service.list_workers()[0].kill()
        service.wait_for_log("Retrying in 1 s")
        service.wait_for_log("Retrying in 2 s")
        time.sleep(0.5)
        assert service.read_log().count("Retrying") <= 3


def test_engine_fails_only_the_request_that_crashes_workers(start_faulty_server):
    with create_thread_pool() as clients, start_faulty_server(max_batch=4) as (service, _):
        expected = [service.detect_one(make_encoded_image(seed), threshold=0) for seed in range(3)]
        (worker,) = service.list_workers()
        worker.suspend()
        crashing_request = clients.submit(service.detect, encode_image(Image.new("RGB", (160, 120), (1, 2, 3))))
        other_requests = [
            clients.submit(service.detect_one, make_encoded_image(seed), threshold=0) for seed in range(3)
        ]
        wait_until(lambda: service.get_metric("queue_depth") == 4)
        worker.resume()
        assert (crashing_request.result().status_code, crashing_request.result().json()["error"]["code"]) == (
            500,
            "worker_crashed",
        )
        np.testing.assert_allclose(
            list_boxes(request.result() for request in other_requests), list_boxes(expected), atol=0.1
        )
        assert service.get_metric("worker_restarts_total") == 4
        service.wait_for_log("Segmentation fault")


def test_watchdog_restarts_worker_after_worker_timeout(start_faulty_server):
    with start_faulty_server(worker_timeout=3, heartbeat_timeout=8) as (service, set_fault):
        set_fault("hang")
        assert service.detect_one(make_encoded_image())["width"] == 160
        service.wait_for_log(r"completed no job within worker_timeout \(3 s\)")
