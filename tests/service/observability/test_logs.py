"""Structured logs and request ids."""

import base64
import json
import logging
import re
import subprocess
import sys

import httpx
import pytest

from deformserve.service.observability import logs
from tests.support.images import make_encoded_image
from tests.support.server import COMMAND, build_environment, start_cpu_server, wait_until


def wait_for_access_line(service, response):
    request_id = response.headers["x-request-id"]
    (line,) = wait_until(lambda: [line for line in service.read_log().splitlines() if request_id in line])
    return line


def test_access_log_has_one_json_line_with_each_response_request_id(service):
    accepted, rejected = (
        service.detect(make_encoded_image()),
        service.detect(make_encoded_image()[:500], {"X-Request-Id": "trace-7"}),
    )
    assert rejected.headers["x-request-id"] == "trace-7"
    accepted_line, rejected_line = (
        json.loads(wait_for_access_line(service, response)) for response in (accepted, rejected)
    )
    assert accepted_line.items() >= {"level": "info", "method": "POST", "route": "/v1/detect", "status": 200}.items()
    assert accepted_line["ms"] > 0
    assert (accepted_line["client"], accepted_line["pid"]) == ("127.0.0.1", service.process.pid)
    assert rejected_line.items() >= {"request_id": "trace-7", "status": 400, "code": "damaged_image"}.items()
    assert all(json.loads(line)["time"].endswith("Z") for line in service.read_log().splitlines())


@pytest.mark.parametrize("request_id", [b'a" level="error', b"\xff\xfe", b"a\tb", b"x" * 129])
def test_request_id_is_replaced_if_invalid(service, request_id):
    assert re.fullmatch(
        "[0-9a-f]{16}", service.detect(make_encoded_image(), {"X-Request-Id": request_id}).headers["x-request-id"]
    )


def test_log_contains_no_client_data_and_no_traceback_for_client_errors(bundle):
    with start_cpu_server(bundle, log_level="debug", log_format="text", api_key="secret-key") as service:
        service.client.headers["Authorization"] = "Bearer secret-key"
        responses = [
            service.detect(files=[("file", ("secret.png", make_encoded_image()))]),
            service.detect(files=[("file", ("secret.png", b"secret text"))]),
            service.detect(json={"secret": [base64.b64encode(make_encoded_image()).decode()]}),
            service.detect(b"--secret", {"Content-Type": "multipart/form-data; boundary=secret2"}),
            service.detect(make_encoded_image(), secret="secret"),
            service.detect(make_encoded_image(), {"Authorization": "Bearer secret-guess"}),
            service.client.get("/secret%0Aline"),
        ]
        for response in responses:
            assert f" status={response.status_code} " in wait_for_access_line(service, response)
        assert not re.search("secret|Traceback|iVBOR|PNG", service.read_log())


def test_access_log_omits_health_checks_and_scrapes(service):
    for path in ("/healthz", "/readyz", "/metrics"):
        service.client.get(path)
    wait_for_access_line(service, service.detect(make_encoded_image()))
    assert not re.search("healthz|readyz|/metrics", service.read_log())


def test_background_log_does_not_block_the_service_if_stderr_is_not_read(bundle):
    command = [*COMMAND, "serve", bundle, "--port", "0", "--device", "cpu", "--workers", "1"]
    with subprocess.Popen(
        command, env=build_environment(drain_delay=0), stderr=subprocess.PIPE, pipesize=4096
    ) as process:
        try:
            url = next(match for line in process.stderr if (match := re.search(rb"Ready on ([^\"]+)", line)))[1]
            with httpx.Client(base_url=url.decode(), timeout=60, trust_env=False) as client:
                assert {client.get("/v1/models").status_code for _ in range(500)} == {200}
                assert client.post("/v1/detect", content=make_encoded_image()).status_code == 200
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_background_log_drops_and_counts_lines_while_its_queue_is_full(monkeypatch, capfd):
    monkeypatch.setattr(logs, "_MAX_QUEUED_LINES", 3)
    handler = logs.BackgroundLogHandler(lambda line: f"{line.message}\n".encode())
    for index in range(10):
        handler.handle(logging.makeLogRecord({"msg": str(index)}))
    handler.listener.start()
    handler.flush()
    handler.handle(logging.makeLogRecord({"msg": "later"}))
    handler.flush()
    lines = capfd.readouterr().err.splitlines()
    assert lines == ["0", "1", "2", "7 lines were dropped: the log is read too slowly", "later"]


LOG_AND_EXIT = """
import logging, os
from deformserve.service.observability.logs import request_id, start_background_logging
start_background_logging("info", "text")
request_id.set("a\\n\\x1b")
for index in range(1000):
    logging.getLogger("deformserve").info("Line %d", index)
logging.shutdown()
os._exit(0)
"""


def test_background_log_writes_all_lines_on_shutdown_and_escapes_control_characters():
    process = subprocess.run([sys.executable, "-c", LOG_AND_EXIT], capture_output=True, text=True, timeout=60)
    messages = [line.partition("] ")[2] for line in process.stderr.splitlines()]
    assert messages == [rf'Line {index} request_id="a\n\u001b"' for index in range(1000)]
