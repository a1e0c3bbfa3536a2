"""Request limits, timeouts and overload. benchmarks.overload measures the latency of a rejection."""

import http.client
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from deformserve.service.settings import MEGABYTE
from tests.support import server
from tests.support.images import encode_image, make_encoded_image, make_image
from tests.support.server import (
    create_thread_pool,
    hold_requests,
    open_connection,
    send_request_headers,
    start_cpu_server,
    wait_until,
)


@pytest.fixture(scope="module")
def limited_service(bundle):
    limits = {"max_body_mb": 1, "max_images": 3, "max_megapixels": 1, "body_timeout": 2, "idle_timeout": 2}
    with start_cpu_server(bundle, **limits) as service:
        # So that the client never reuses a connection that `idle_timeout` is closing.
        service.client.headers["Connection"] = "close"
        yield service


def get_status_and_code(response):
    return response.status_code, response.json()["error"]["code"]


def read_until_closed(connection):
    received = b""
    try:
        while data := connection.recv(1 << 16):
            received += data
    except ConnectionResetError:
        pass
    return received


def test_max_body_mb_applies_to_content_length_and_chunked_body(limited_service):
    with send_request_headers(limited_service, MEGABYTE + 1) as connection:
        assert b" 413 " in connection.recv(100)
    assert get_status_and_code(limited_service.detect(iter([b"x" * 600_000] * 2))) == (413, "body_too_large")
    assert limited_service.detect(make_encoded_image().ljust(MEGABYTE, b"\0")).status_code == 200


@pytest.mark.parametrize("connection_header", ["close", "keep-alive"])
def test_connection_delivers_error_to_client_that_reads_after_upload(limited_service, connection_header):
    client = http.client.HTTPConnection("127.0.0.1", limited_service.client.base_url.port, timeout=60)
    client.request("POST", "/v1/detect", bytes(40 * MEGABYTE), {"Connection": connection_header})
    response = client.getresponse()
    assert (response.status, b"body_too_large" in response.read()) == (413, True)
    client.close()


def test_max_images_and_max_megapixels_are_inclusive_limits(limited_service):
    assert limited_service.detect(files=[("file", make_encoded_image())] * 3).status_code == 200
    response = limited_service.detect(files=[("file", make_encoded_image())] * 4)
    assert get_status_and_code(response) == (413, "too_many_images")
    assert limited_service.detect(encode_image(Image.new("L", (1000, 1000)))).status_code == 200
    response = limited_service.detect(encode_image(Image.new("L", (1000, 1001))))
    assert get_status_and_code(response) == (413, "too_many_pixels")


def test_max_megapixels_default_accepts_108_megapixel_image(service):
    result = service.detect_one(encode_image(make_image().resize((12000, 9000), Image.Resampling.NEAREST), "JPEG"))
    assert (result["width"], result["height"]) == (12000, 9000)


def test_connection_times_out_on_incomplete_body_incomplete_headers_and_no_request(limited_service):
    with (
        send_request_headers(limited_service, 100) as incomplete_body,
        open_connection(limited_service) as incomplete_headers,
        open_connection(limited_service) as no_request,
        open_connection(limited_service) as incomplete_second_request,
    ):
        incomplete_headers.sendall(b"POST /v1/detect HTTP/1.1\r\n")
        incomplete_second_request.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b" 200 " in incomplete_second_request.recv(1000)
        incomplete_second_request.sendall(b"GET /healthz")
        assert b" 408 " in read_until_closed(incomplete_body)
        assert read_until_closed(incomplete_headers) == b""
        assert read_until_closed(no_request) == b""
        assert b"HTTP" not in read_until_closed(incomplete_second_request)


def test_idle_timeout_does_not_apply_to_inflight_request(limited_service):
    with create_thread_pool() as executor:
        worker, (future,) = hold_requests(limited_service, executor, 1)
        time.sleep(2.5)
        worker.resume()
        assert future.result()["width"] == 160


def test_connection_rejects_oversized_headers(limited_service):
    assert limited_service.detect(make_encoded_image(), {"Cookie": "x" * 30_000}).status_code == 200
    with open_connection(limited_service) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * MEGABYTE)
        assert b"the limit is 64 kB" in read_until_closed(connection)


def test_connection_closes_when_client_does_not_read_response(bundle):
    with start_cpu_server(bundle, body_timeout=2) as service, socket.socket() as non_reading_socket:
        noise_image = encode_image(
            Image.merge("RGB", [Image.effect_noise((1600, 1600), 90) for _ in "RGB"]), "JPEG", quality=95
        )
        non_reading_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        non_reading_socket.connect(("127.0.0.1", service.client.base_url.port))
        non_reading_socket.sendall(
            b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nAccept: image/png\r\nContent-Length: %d\r\n\r\n"
            % len(noise_image)
            + noise_image
        )
        wait_until(lambda: service.get_metric("images_total") == 1)
        server_process = psutil.Process(service.process.pid)
        wait_until(
            lambda: (
                non_reading_socket.getsockname()
                not in [connection.raddr for connection in server_process.net_connections()]
            ),
            60,
        )


def test_server_raises_soft_file_descriptor_limit(bundle, monkeypatch):
    monkeypatch.setattr(server, "COMMAND", ["prlimit", "--nofile=64:1024", *server.COMMAND])
    with start_cpu_server(bundle) as service, ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(open_connection(service))
        service.list_workers()[0].kill()
        assert service.detect_one(make_encoded_image())["width"] == 160


REQUEST_HEADERS = (
    b"POST /v1/detect?threshold=0.5 HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\nContent-Encoding: identity\r\n"
)
RAW_REQUESTS = [
    REQUEST_HEADERS + b"Content-Length: 4\r\n\r\nbody",
    REQUEST_HEADERS + b"Transfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
]


@settings(max_examples=200)
@given(st.sampled_from(RAW_REQUESTS), st.integers(0, 135), st.integers(0, 8), st.binary(max_size=4))
def test_connection_handles_corrupt_request_without_500_or_hang(
    limited_service, raw_request, start, length, replacement
):
    with open_connection(limited_service) as connection:
        connection.sendall(raw_request[:start] + replacement + raw_request[start + length :])
        connection.shutdown(socket.SHUT_WR)
        assert b"HTTP/1.1 5" not in read_until_closed(connection)
    assert [line for line in limited_service.read_log().splitlines() if "Traceback" in line] == []


def test_request_timeout_returns_504_and_cancels_queued_images(bundle):
    with start_cpu_server(bundle, request_timeout=3) as service:
        (worker,) = service.list_workers()
        worker.suspend()
        assert get_status_and_code(service.detect(files=[("file", make_encoded_image())] * 100)) == (504, "timed_out")
        worker.resume()
        service.detect_one(make_encoded_image())
        # Jobs that were already dispatched may start before the worker reads their cancellation.
        assert service.get_metric("batch_size_sum") <= 2 * psutil.cpu_count() + 3
        assert service.get_metric("queue_depth") == 0


def test_queue_images_rejects_excess_with_bounded_memory_and_completes_admitted_requests(bundle):
    with start_cpu_server(bundle, queue_images=6, heartbeat_timeout=600) as service, create_thread_pool() as executor:
        worker, futures = hold_requests(service, executor, 6)
        server_process = psutil.Process(service.process.pid)
        initial_rss, body = server_process.memory_info().rss, bytes(MEGABYTE)
        for _ in range(200):
            response = service.detect(body)
            assert (*get_status_and_code(response), response.headers["retry-after"]) == (429, "overloaded", "1")
        assert server_process.memory_info().rss < initial_rss + 20 * MEGABYTE
        assert [service.client.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        worker.resume()
        assert [future.result()["width"] for future in futures] == [160] * 6
        assert service.detect(make_encoded_image()).status_code == 200


def test_queue_mb_counts_partial_uploads(bundle):
    with start_cpu_server(bundle, queue_mb=2) as service:
        large_image = make_encoded_image().ljust(MEGABYTE, b"\0")

        def is_queue_full():
            with send_request_headers(service, MEGABYTE, "Expect: 100-continue") as connection:
                return b" 429 " in connection.recv(100)

        with send_request_headers(service, 2 * MEGABYTE) as partial_upload:
            partial_upload.sendall(bytes(3 * MEGABYTE // 2))
            wait_until(is_queue_full)
            assert service.detect(iter([large_image])).status_code == 429
            assert service.detect(make_encoded_image()).status_code == 200
        wait_until(lambda: service.detect(large_image).status_code == 200)


def test_queue_seconds_rejects_request_by_estimated_wait(bundle):
    with (
        start_cpu_server(bundle, queue_seconds=0.001, heartbeat_timeout=600) as service,
        create_thread_pool() as executor,
    ):
        assert service.detect(files=[("file", make_encoded_image())] * 20).status_code == 200
        worker, futures = hold_requests(service, executor, 64)
        assert "queue_seconds is 0.001" in service.detect(make_encoded_image()).json()["error"]["message"]
        worker.resume()
        assert [future.result()["width"] for future in futures] == [160] * 64


def test_queue_seconds_rejects_excess_of_burst_after_start_and_reload(bundle):
    """The worker is suspended, so there is never a throughput estimate that could reject on arrival."""
    with (
        start_cpu_server(bundle, queue_seconds=0.2, heartbeat_timeout=600) as service,
        create_thread_pool() as executor,
    ):

        def check_burst():
            worker, futures = hold_requests(service, executor, 64)
            responses = list(executor.map(service.detect, [make_encoded_image()] * 20))
            outcomes = {(*get_status_and_code(response), response.headers["retry-after"]) for response in responses}
            assert outcomes == {(429, "overloaded", "1")}
            worker.resume()
            assert [future.result()["width"] for future in futures] == [160] * 64

        check_burst()
        service.process.send_signal(signal.SIGHUP)
        service.wait_for_log("Reloaded")
        wait_until(lambda: len(service.list_workers()) == 1)
        check_burst()
        assert service.get_metric("batch_size_sum") == 2 * 64


def test_queue_seconds_admits_burst_that_completes_in_time(bundle):
    with start_cpu_server(bundle, heartbeat_timeout=600) as service, create_thread_pool() as executor:
        worker, futures = hold_requests(service, executor, 90)
        worker.resume()
        assert [future.result()["width"] for future in futures] == [160] * 90


def test_engine_reserves_capacity_for_single_image_and_schedules_it_fairly(bundle):
    with start_cpu_server(bundle, queue_images=256, heartbeat_timeout=600) as service, create_thread_pool() as executor:
        (worker,) = service.list_workers()
        worker.suspend()
        large_batch = [("file", make_encoded_image(size=(900, 600)))] * 128
        large_future = executor.submit(service.detect, files=large_batch)
        wait_until(lambda: service.get_metric("queue_depth") == 128)
        assert service.detect(files=large_batch).status_code == 429
        single_future = executor.submit(service.detect, make_encoded_image())
        wait_until(lambda: service.get_metric("queue_depth") == 129)
        worker.resume()
        request_ids = [
            future.result().raise_for_status().headers["x-request-id"] for future in (single_future, large_future)
        ]
        service.wait_for_log(f"(?s){request_ids[0]}.*{request_ids[1]}")


def test_connection_frees_body_of_rejected_request(bundle):
    connection_count, body_bytes = 400, 60_000
    request_headers = f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {body_bytes}\r\n\r\n".encode()
    with start_cpu_server(bundle, api_key="secret") as service, ExitStack() as stack:
        server_process = psutil.Process(service.process.pid)
        initial_rss = server_process.memory_info().rss
        for _ in range(connection_count):
            (connection := stack.enter_context(open_connection(service))).sendall(request_headers + bytes(body_bytes))
            assert b" 401 " in connection.recv(100)
        assert server_process.memory_info().rss - initial_rss < connection_count * body_bytes / 2
