"""Every byte of a request counts against `queue_mb`, from its upload until its response is sent."""

import json
import re
import tracemalloc

import pytest

from deformserve.service.http.bodies import parse_body
from deformserve.service.http.tensors import parse_infer_request
from deformserve.service.schemas.errors import BadRequestError
from deformserve.service.settings import MEGABYTE
from tests.support.images import make_encoded_image
from tests.support.large_requests import (
    MULTIPART_CONTENT_TYPE,
    encode_multipart,
    make_noise_image,
    read_at_rate,
    read_peak_rss,
    request_overlays,
)
from tests.support.server import create_thread_pool, start_cpu_server, wait_until

NOISE_IMAGE = make_noise_image(1000)
"""Its result takes about 2 MB. The kernel's buffers take up to 4 MB of a response."""


def test_queue_mb_counts_response_until_it_is_read(bundle):
    with start_cpu_server(bundle, queue_mb=20) as service:
        expected = service.detect_one(NOISE_IMAGE, view="photo", legend=False)
        with request_overlays(service, NOISE_IMAGE, 6) as unread_connection:
            response = unread_connection.getresponse()
            assert service.get_metric("queue_bytes") == int(response.headers["content-length"]) > 10 * MEGABYTE
            with request_overlays(service, NOISE_IMAGE, 6) as second_connection:
                rejected_response = second_connection.getresponse()
                assert (rejected_response.status, rejected_response.headers["retry-after"]) == (429, "1")
            assert service.detect(make_encoded_image()).status_code == 200
            assert [result["overlay"] for result in json.load(response)["results"]] == [expected["overlay"]] * 6
            wait_until(lambda: service.get_metric("queue_bytes") == 0)
        with request_overlays(service, NOISE_IMAGE, 6) as abandoned_connection:
            assert abandoned_connection.getresponse().status == 200
        wait_until(lambda: service.get_metric("queue_bytes") == 0)
        # No retry could succeed, so this is not a 429.
        oversized_response = service.detect(files=[("file", NOISE_IMAGE)] * 12, view="photo", legend=False)
        assert (oversized_response.status_code, oversized_response.json()["error"]["code"]) == (413, "answer_too_large")


def test_response_timeout_aborts_only_readers_below_minimum_rate(bundle):
    with (
        start_cpu_server(bundle, body_timeout=1.5) as service,
        create_thread_pool() as executor,
        request_overlays(service, NOISE_IMAGE, 8, {"X-Request-Id": "slow"}) as slow_connection,
        request_overlays(service, NOISE_IMAGE, 8, {"X-Request-Id": "steady"}) as steady_connection,
    ):

        def has_timed_out():
            return re.search('"request_id":"slow".*"code":"slow_reader"', service.read_log())

        # Fast enough for the kernel to see progress, so TCP_USER_TIMEOUT does not expire.
        slow_read_future = executor.submit(lambda: read_at_rate(slow_connection.getresponse(), 300_000, has_timed_out))
        assert read_at_rate(steady_connection.getresponse(), 4 * MEGABYTE)
        assert not slow_read_future.result() and has_timed_out()
        wait_until(lambda: service.get_metric("queue_bytes") == 0)
        assert "Traceback" not in service.read_log()


@pytest.mark.parametrize("part_count", [1, 8])
def test_server_keeps_one_copy_of_concurrent_uploads(bundle, part_count):
    client_count, body_bytes = 6, 48 * MEGABYTE
    body = encode_multipart([make_encoded_image().ljust(body_bytes // part_count, b"\0")] * part_count)
    with start_cpu_server(bundle, heartbeat_timeout=600) as service, create_thread_pool() as executor:
        idle_rss, (worker,) = read_peak_rss(service.process.pid), service.list_workers()
        worker.suspend()
        headers = {"Content-Type": MULTIPART_CONTENT_TYPE}
        futures = [executor.submit(service.detect, body, headers) for _ in range(client_count)]
        wait_until(lambda: service.get_metric("queue_depth") == client_count * part_count)
        worker.resume()
        assert [future.result().status_code for future in futures] == [200] * client_count
        # One more body for the copy that is being parsed, and one for the allocator's overhead.
        assert read_peak_rss(service.process.pid) - idle_rss < (client_count + 2) * body_bytes
        wait_until(lambda: service.get_metric("queue_bytes") == 0)


@pytest.mark.parametrize(
    ("template", "parse"),
    [
        (b'{"images": [%s]}', lambda body: parse_body(body, "", 128)),
        (b'{"inputs": [{"data": [%s]}]}', lambda body: parse_infer_request(body, None, 128)),
    ],
    ids=["v1", "v2"],
)
def test_json_parser_rejects_excess_values_before_decoding(template, parse):
    body = template % b",".join([b'"YWJj"'] * 500_000)
    tracemalloc.start()
    try:
        with pytest.raises(BadRequestError, match="JSON contains more than"):
            parse(body)
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()


def test_error_response_does_not_echo_a_large_body(service):
    response = service.detect(json={"x" * MEGABYTE: []})
    assert (response.status_code, len(response.content) < 10_000) == (400, True)
