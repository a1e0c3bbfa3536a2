"""Large requests and responses, and a process's peak memory, for tests and benchmarks."""

import http.client
import re
import socket
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
from PIL import Image

from tests.support.images import encode_image

_MULTIPART_BOUNDARY = "deformserve-boundary"
MULTIPART_CONTENT_TYPE = f"multipart/form-data; boundary={_MULTIPART_BOUNDARY}"


def encode_multipart(images):
    """Return a request body of `MULTIPART_CONTENT_TYPE`, with one `file` part for each encoded image."""
    delimiter = f"--{_MULTIPART_BOUNDARY}".encode()
    part_headers = delimiter + b'\r\nContent-Disposition: form-data; name="file"; filename="image.jpg"\r\n\r\n'
    return b"".join(part_headers + image + b"\r\n" for image in images) + delimiter + b"--\r\n"


def make_noise_image(side_length):
    """Return a square PNG of tiled noise, which is small, but whose JPEG overlay is large."""
    tile = np.random.default_rng(0).integers(0, 256, (5, 50, 3), np.uint8)
    return encode_image(Image.fromarray(np.tile(tile, (side_length // 5, side_length // 50, 1))))


def request_overlays(service, image, image_count, headers=None):
    """Request `image_count` overlays of `image`, and return the connection, with the response unread."""
    request = httpx.Request("POST", service.url, files=[("file", image)] * image_count, headers=headers)
    connection = http.client.HTTPConnection("127.0.0.1", service.client.base_url.port, timeout=300)
    connection.connect()
    # A fixed SO_RCVBUF stops the kernel from growing the buffer until it contains the entire response.
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    connection.request("POST", "/v1/detect?view=photo&legend=false", request.read(), dict(request.headers))
    return closing(connection)


def read_at_rate(response, bytes_per_second, stop=lambda: False):
    """Read `response` until it ends or `stop()` is true, and return whether the entire body was read."""
    start_time, byte_count = time.monotonic(), 0
    with suppress(ConnectionResetError):
        while not stop() and (chunk := response.read(1 << 16)):
            byte_count += len(chunk)
            time.sleep(max(0, start_time + byte_count / bytes_per_second - time.monotonic()))
    return byte_count == int(response.headers["content-length"])


def read_peak_rss(pid):
    """Return the process's peak resident set size, in bytes."""
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10
