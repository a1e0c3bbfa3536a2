"""Run the `deformserve` command and its server in subprocesses, for tests and benchmarks."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.images import make_encoded_image

COMMAND = [sys.executable, "-m", "deformserve.cli"]


def build_environment(environment=os.environ, **settings):
    """Return `environment`, with a `DEFORMSERVE_` variable for each of `settings`."""
    return environment | {f"DEFORMSERVE_{name.upper()}": str(value) for name, value in settings.items()}


def run_cli(*arguments, **settings):
    """Run `deformserve` with `arguments` and `settings`, and return the completed process with its output."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=build_environment(**settings), capture_output=True, text=True, timeout=580)


def wait_until(condition, timeout=120):
    """Poll `condition` until it returns a true value, and return that value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after the timeout of {timeout} s"
        time.sleep(0.02)
    return value


class Service:
    """A server process that is listening, with its log and an HTTP client."""

    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        self.url = self.wait_for_log(r"Listening on (\S+)")[1]
        self.client = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def read_log(self):
        return os.pread(self._log_file.fileno(), 1 << 24, 0).decode()

    def wait_for_log(self, pattern):
        """Return the first match of the regular expression `pattern` in the log. Fail if the server exits first."""

        def search_log():
            assert self.process.poll() is None, self.read_log()
            return re.search(pattern, self.read_log())

        return wait_until(search_log, 580)

    def wait_until_ready(self):
        self.wait_for_log("Ready on")

    def list_workers(self):
        """Return the server's child processes, as `psutil.Process` objects."""
        return psutil.Process(self.process.pid).children()

    def detect(self, image=None, headers=None, files=None, json=None, **query):
        """Post to /v1/detect, and return the response, whatever its status."""
        return self.client.post("/v1/detect", content=image, files=files, json=json, headers=headers, params=query)

    def detect_one(self, image, **query):
        """Post one encoded image, assert status 200, and return its result as a dictionary."""
        response = self.detect(image, **query)
        assert response.status_code == 200, response.text
        (result,) = response.json()["results"]
        return result

    def get_metric(self, name, **labels):
        """Return the sum of the series of `deformserve_<name>` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"deformserve_{name}" and labels.items() <= sample.labels.items()
        )


def create_thread_pool():
    return ThreadPoolExecutor(90)


def hold_requests(service, executor, request_count):
    """Suspend the only worker, and submit requests that stay in flight until it resumes.

    Returns:
        The worker's process, and the future of each request's result.
    """
    (worker,) = service.list_workers()
    worker.suspend()
    futures = [executor.submit(service.detect_one, make_encoded_image(seed)) for seed in range(request_count)]
    wait_until(lambda: service.get_metric("queue_depth") == request_count)
    return worker, futures


def open_connection(service):
    return socket.create_connection(("127.0.0.1", service.client.base_url.port), timeout=60)


def send_request_headers(service, content_length, *header_lines):
    """Send the headers of a request to /v1/detect but no body, and return the socket."""
    connection = open_connection(service)
    lines = "POST /v1/detect HTTP/1.1", "Host: localhost", f"Content-Length: {content_length}", *header_lines, "", ""
    connection.sendall("\r\n".join(lines).encode())
    return connection


@contextmanager
def spawn_server_process(*arguments, **settings):
    """Yield a `deformserve serve` process and its log file, and kill the process on exit."""
    with tempfile.TemporaryFile("a+b") as log_file:
        command = [*COMMAND, "serve", *map(str, arguments)]
        process = subprocess.Popen(
            command, env=build_environment(**{"http_port": 0} | settings), stdout=log_file, stderr=log_file
        )
        try:
            yield process, log_file
        finally:
            process.kill()
            process.wait()


@contextmanager
def start_server(*arguments, ready=True, **settings):
    """Yield a `Service` on a free port. If `ready` is true, first wait until it can serve requests."""
    with spawn_server_process(*arguments, **settings) as (process, log_file):
        service = Service(process, log_file)
        with service.client:
            if ready:
                service.wait_until_ready()
            yield service


def start_cpu_server(bundle, **settings):
    """Call `start_server` for `bundle` on the CPU, with one worker by default."""
    return start_server(bundle, device="cpu", **({"workers": 1} | settings))
