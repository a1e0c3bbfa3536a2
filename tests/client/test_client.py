"""The Python client, and the in-process detector that returns the same results."""

import io
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import msgspec
import numpy as np
import pytest
import supervision

from deformserve.client import Client, RequestError, Result, ServiceError, remote
from deformserve.client.local import LocalDetector
from tests.support.images import (
    compute_mean_error,
    decode_image,
    encode_image,
    encode_with_orientation,
    make_encoded_image,
    make_image,
)
from tests.support.server import create_thread_pool, run_cli, start_cpu_server, start_server
from tests.support.tiny import SPEC


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as client:
        yield client


@pytest.fixture(scope="module")
def local_detector(bundle):
    with LocalDetector(bundle, precision="fp32") as detector:
        yield detector


@pytest.fixture(params=["client", "local_detector"])
def detector(request):
    return request.getfixturevalue(request.param)


def get_boxes(result):
    return np.array([detection.box for detection in result.detections])


def test_detector_returns_same_result_as_http_api(detector, service):
    choices = {"threshold": 0, "offsets": True, "dilation": True, "depth": 3, "view": "points", "overlay_format": "png"}
    result = detector.detect(make_encoded_image(), detections=[1, 3], pixels=np.array([(5, 6), (70.5, 80)]), **choices)
    expected = msgspec.convert(
        service.detect_one(make_encoded_image(), detections="1,3", pixel=["5,6", "70.5,80"], **choices), Result
    )
    assert type(result) is Result
    np.testing.assert_allclose(get_boxes(result), get_boxes(expected), atol=0.011)
    np.testing.assert_allclose(result.dilation.values, expected.dilation.values, atol=2e-3)
    assert [detection.sampling is not None for detection in result.detections] == [
        False,
        True,
        False,
        True,
        False,
        False,
    ]
    assert [trace.unit for trace in result.pixels] == [trace.unit for trace in expected.pixels]
    assert compute_mean_error(decode_image(result.overlay), decode_image(expected.overlay)) < 0.1
    assert (detector.model().labels, detector.model().digest) == (
        list(SPEC.labels),
        service.detect(make_encoded_image()).json()["digest"],
    )


def test_client_accepts_every_image_source_type(client, tmp_path):
    (path := tmp_path / 'a "b" é.png').write_bytes(make_encoded_image())
    expected = get_boxes(client.detect(make_encoded_image(), threshold=0))
    # A Pillow image's EXIF orientation is ignored.
    image_with_exif = decode_image(encode_with_orientation(make_image(), 3)).rotate(180)
    for source in (
        path,
        str(path),
        io.BytesIO(make_encoded_image()),
        bytearray(make_encoded_image()),
        make_image(),
        image_with_exif,
    ):
        result = client.detect(source, threshold=0)
        np.testing.assert_allclose(get_boxes(result), expected, atol=0.011)
        assert result.name == (str(path) if source in (path, str(path)) else None)
    for mode, image_format in (("CMYK", "TIFF"), ("P", "GIF"), ("LA", "PNG"), ("L", "JPEG")):
        encoded_image = encode_image(
            make_image().convert(mode), image_format, **({"transparency": 100} if mode == "P" else {})
        )
        assert client.detect(decode_image(encoded_image), threshold=0) == client.detect(encoded_image, threshold=0)
    with pytest.raises(TypeError, match="RGB or BGR"):
        client.detect(np.asarray(make_image()))


def test_detector_raises_same_errors_locally_and_remotely(detector):
    for image, choices, expected in (
        (b'{"images": []}', {}, (415, "unsupported_image")),
        (b"", {}, (400, "empty_image")),
        (make_encoded_image(), {"treshold": 0}, (400, "bad_parameter")),
        (make_encoded_image(), {"pixels": [(-1, 0)]}, (400, "bad_parameter")),
        (make_encoded_image(), {"layer": "none"}, (400, "bad_parameter")),
    ):
        with pytest.raises(RequestError) as raised:
            detector.detect(image, **choices)
        assert (raised.value.status, raised.value.code) == expected


def test_detect_many_keeps_order_skips_failures_and_reads_lazily(detector, tmp_path):
    images = [
        make_encoded_image(0, (900, 700)),
        b"text",
        *(make_encoded_image(size, (size, 50)) for size in range(40, 60)),
        tmp_path / "missing",
    ]
    failed_images = []
    results = list(detector.detect_many(images, lambda image, _: failed_images.append(image)))
    assert [result.width for _, result in results] == [900, *range(40, 60)]
    assert failed_images == [b"text", tmp_path / "missing"]
    with pytest.raises(RequestError, match="expected an image"):
        list(detector.detect_many(images))
    with pytest.raises(RequestError, match="depth"):
        list(detector.detect_many(images[2:4], lambda *_: None, depth=7))
    counter = iter(range(10**9))
    next(detector.detect_many(images[2] for _ in counter))
    assert next(counter) <= 2 * detector.concurrency + 1


@pytest.mark.parametrize("threshold", [0, 1])
def test_result_converts_to_supervision(client, threshold):
    result = client.detect(make_encoded_image(), threshold=threshold)
    converted = result.to_supervision()
    assert len(converted) == len(result.detections) == (0 if threshold else 6)
    np.testing.assert_allclose(converted.xyxy.ravel(), get_boxes(result).ravel(), atol=1e-4)
    np.testing.assert_allclose(converted.confidence, [detection.score for detection in result.detections], atol=1e-6)
    assert converted.class_id.tolist() == [detection.label_id for detection in result.detections]
    assert list(converted["class_name"]) == [detection.label for detection in result.detections]
    annotated = supervision.LabelAnnotator().annotate(make_image(), converted)
    assert (compute_mean_error(annotated, make_image()) > 0) == bool(result.detections)


def test_client_imports_no_heavy_library(service, tmp_path):
    (tmp_path / "a.png").write_bytes(make_encoded_image())
    program = f"import sys, deformserve.client as c; c.Client({service.url!r}).detect('a.png'); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert {"torch", "numpy", "PIL", "fastapi", "httpx"}.intersection(process.stdout.split()) == {"httpx"}


def test_client_sends_api_key_retries_overload_and_reads_early_rejection(bundle, monkeypatch):
    with start_server(bundle, api_key="sesame", queue_images=1, max_body_mb=1, precision="fp32") as service:
        with Client(service.url) as client, pytest.raises(RequestError, match="API key"):
            list(client.detect_many([make_encoded_image()], lambda *_: None))
        monkeypatch.setenv("DEFORMSERVE_API_KEY", "sesame\n")
        with Client(service.url, concurrency=4) as client:
            assert len(list(client.detect_many([make_encoded_image(size=(400, 400))] * 4))) == 4
            assert service.get_metric("requests_total", status="429") > 0
            with pytest.raises(RequestError, match="max_body_mb is 1"):
                client.detect(bytes(30 << 20))


@contextmanager
def start_stub_server(*replies):
    """Yield the address of a stub server. Each reply is a status and a body, or None to close the connection."""
    remaining = list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if reply := remaining.pop(0):
                self.wfile.write(b"HTTP/1.0 %d Text\r\nRetry-After: 0\r\n\r\n%s" % reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_client_retries_until_retry_timeout(service):
    models = service.client.get("/v1/models").content
    with start_stub_server(None, (503, b"<html>"), (200, models)) as address, Client(address) as client:
        assert client.model().name == "tiny"
    with start_stub_server(*[(429, b"")] * 9) as address, Client(address, patience=0.4) as client:
        start_time = time.monotonic()
        with pytest.raises(RequestError, match="returned 429"):
            client.model()
        assert time.monotonic() - start_time >= 0.2
    for replies, cause in (
        ([(200, b"<html>")], "not a deformserve response"),
        ([(404, b"")], "404"),
        ([None] * 3, "no response"),
    ):
        with (
            start_stub_server(*replies) as address,
            Client(address, patience=0) as client,
            pytest.raises(ServiceError, match=cause),
        ):
            client.model()


def test_client_retries_gateway_errors(service):
    replies = (502, b"<html>"), (504, b"<html>"), (200, service.client.get("/v1/models").content)
    with start_stub_server(*replies) as address, Client(address) as client:
        assert client.model().name == "tiny"
    with (
        start_stub_server(*[(502, b"")] * 9) as address,
        Client(address, patience=0.3) as client,
        pytest.raises(ServiceError, match="502"),
    ):
        client.model()


def test_client_waits_for_a_restart_past_the_first_connection_timeout(bundle, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_CONNECTION_TIMEOUT", 0)
    with start_cpu_server(bundle) as first_server, Client(first_server.url) as client, create_thread_pool() as executor:
        expected = client.detect(make_encoded_image())
        first_server.process.kill()
        first_server.process.wait()
        pending = executor.submit(client.detect, make_encoded_image())
        with start_cpu_server(bundle, http_port=first_server.client.base_url.port):
            assert pending.result() == expected


@pytest.fixture
def closed_address():
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unlistened_socket.getsockname()[1]}"


def test_client_that_never_connected_ignores_retry_timeout(closed_address, monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_CONNECTION_TIMEOUT", 0)
    with Client(closed_address, patience=1e9) as client, pytest.raises(ServiceError, match="Check the URL"):
        client.detect(make_encoded_image())


@pytest.mark.slow
def test_detect_command_reports_a_wrong_url(closed_address, tmp_path):
    (image := tmp_path / "a.png").write_bytes(make_encoded_image())
    process = run_cli("detect", image, "--url", closed_address)
    assert (process.returncode, "Traceback" in process.stderr) == (1, False)
    assert f"no response from {closed_address}" in process.stderr
