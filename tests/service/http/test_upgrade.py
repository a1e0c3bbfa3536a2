"""Requests that offer `Upgrade: h2c`, as Java's HttpClient and `curl --http2` do, are served over HTTP/1.1."""

import base64
import json
import re
import socket

import pytest

from tests.support.images import make_encoded_image
from tests.support.programs import ROOT, find_program, run_program
from tests.support.server import open_connection

# Larger than one read from the socket, and than the size at which curl sends `Expect: 100-continue`.
IMAGE = make_encoded_image().ljust(1_500_000, b"\0")
UPGRADE_HEADERS = (
    b"Host: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
)


@pytest.fixture
def request_cases(service, tmp_path):
    """The URL, the request body's path and the expected response text, for /v1 and /v2."""
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(IMAGE).decode()]}
    bodies = {"/v1/detect": IMAGE, "/v2/models/default/infer": json.dumps({"inputs": [tensor]}).encode()}
    request_cases = []
    for index, (path, body) in enumerate(bodies.items()):
        (body_path := tmp_path / f"body{index}").write_bytes(body)
        request_cases.append(
            (service.url + path, body_path, service.client.post(path, content=body).raise_for_status().text)
        )
    return request_cases


def test_upgrade_request_from_java_returns_detections(request_cases):
    arguments = [argument for url, body_path, _ in request_cases for argument in (url, body_path)]
    actual = run_program(find_program("java"), ROOT / "tests/support/clients/PostFile.java", *arguments).splitlines()
    assert actual == [expected for *_, expected in request_cases for _ in ("fixed length", "chunked")]


@pytest.mark.parametrize("header", ["Expect: 100-continue", "Expect:", "Transfer-Encoding: chunked"])
def test_upgrade_request_from_curl_returns_detections_and_keeps_connection(request_cases, header):
    command = find_program("curl"), "--silent", "--noproxy", "*", "--http2", "-H", header, "-w", " %{num_connects}\n"
    for url, body_path, expected in request_cases:
        assert run_program(*command, "--data-binary", f"@{body_path}", url, url) == f"{expected} 1\n{expected} 0\n"


def test_upgrade_request_accepts_multipart_body(request_cases):
    url, body_path, expected = request_cases[0]
    actual = run_program(find_program("curl"), "--silent", "--noproxy", "*", "--http2", "-F", f"file=<{body_path}", url)
    assert actual == expected


@pytest.mark.parametrize("write_size", [7, 1 << 20])
def test_upgrade_requests_keep_boundaries_when_pipelined(service, write_size):
    embedded_request = b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\n\r\n"
    post_template = b"POST /v1/detect HTTP/1.1\r\n" + UPGRADE_HEADERS + b"%sContent-Length: %d\r\n\r\n%s"
    image = make_encoded_image(size=(16, 16))
    stream = (
        post_template % (b"", len(embedded_request), embedded_request)
        + b"GET /healthz HTTP/1.1\r\n%s\r\n" % UPGRADE_HEADERS
        + post_template % (b"Connection: close\r\n", len(image), image)
    )
    with open_connection(service) as connection, connection.makefile("rb") as responses:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(stream), write_size):
            connection.sendall(stream[start : start + write_size])
        assert re.findall(rb"HTTP/1.1 (\d+)", responses.read()) == [b"415", b"200", b"200"]
    assert "Unsupported upgrade" not in service.read_log()
