"""Downloads from a mock of the Hugging Face Hub on the loopback interface."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from deformserve.models.importers.hub import DETR
from tests.support.server import run_cli


class TruncatingHandler(BaseHTTPRequestHandler):
    """Announces a file, and closes the connection before its body."""

    def do_HEAD(self):
        self.send_response(200 if "/resolve/" in self.path else 404)
        for name, value in {"X-Repo-Commit": DETR.revision, "ETag": '"1"', "Content-Length": "1000"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()


@pytest.fixture
def truncating_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
        yield
        server.shutdown()


def test_fetch_file_reports_a_truncated_download_without_a_traceback(truncating_hub):
    process = run_cli("inspect")
    assert (process.returncode, "Traceback" in process.stderr) == (1, False), process.stderr
    assert "could not download config.json" in process.stderr
    assert "closed connection" in process.stderr
