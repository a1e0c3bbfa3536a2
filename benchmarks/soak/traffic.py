"""The soak test's clients. They check each response and record each request."""

import asyncio
import gzip
import itertools
import random
import re
import time
from contextlib import ExitStack
from typing import NamedTuple

import aiohttp
import numpy as np

from benchmarks.load import build_json_body, build_multipart_body
from tests.support.images import encode_image, make_image
from tests.support.large_requests import make_noise_image, read_at_rate, request_overlays

ROUTE = "/v1/detect"
MAX_INFLIGHT_REQUESTS = 60
BURST_SIZE = 400
# The overlays total 7 MB, which exceeds the kernel's socket buffers.
SLOW_READER_IMAGE, SLOW_READER_IMAGE_COUNT = make_noise_image(400), 24
SLOW_READ_SECONDS = 8
"""The approximate duration of one slow reader's connection."""
# The sizes are unique, so a result identifies its image.
IMAGES = [encode_image(make_image(seed, (200 + 9 * seed, 500 - 5 * seed)), "JPEG") for seed in range(64)]
_GZIP_HEADERS = {"Content-Encoding": "gzip"}
_MULTIPART_HEADERS = {"Content-Type": build_multipart_body([]).content_type}
# Body, headers and expected status.
_INVALID_REQUESTS = [
    (IMAGES[0][:700], {}, 400),
    (b"not an image", {}, 415),
    (b'{"images": ["?"]}', {}, 400),
    (IMAGES[0], _GZIP_HEADERS, 400),
    (gzip.compress(bytes(3 << 20)), _GZIP_HEADERS, 413),
    (build_multipart_body([IMAGES[1], b"text", IMAGES[2]]).content, _MULTIPART_HEADERS, 415),
]


class RequestRecord(NamedTuple):
    category: str
    image_count: int
    status: int | None
    """None if the client disconnected before the response."""


def list_sorted_boxes(result):
    return sorted(detection["box"] for detection in result["detections"])


def encode_request(images, encoding):
    """Return a body and its headers. The encodings "raw" and "gzip" take one image."""
    match encoding:
        case "raw":
            return images[0], {}
        case "gzip":
            return gzip.compress(images[0]), _GZIP_HEADERS
        case "multipart":
            return build_multipart_body(images).content, _MULTIPART_HEADERS
        case "json":
            return build_json_body(images).content, {}


class TrafficGenerator:
    """Sends requests to `service`, and stores a `RequestRecord` for each in `records`, by request ID.

    Args:
        labels_by_digest: the label names of each bundle that may be served.
    """

    def __init__(self, service, labels_by_digest, seed):
        self._service, self._labels_by_digest, self._random = service, labels_by_digest, random.Random(seed)
        self._expected_results = [service.detect_one(image, threshold=0) for image in IMAGES]
        self._inflight_requests = asyncio.Semaphore(MAX_INFLIGHT_REQUESTS)
        self.records, self.latencies, self.burst_latencies = {}, [], []

    async def send_requests(self, seconds, requests_per_second):
        """Send requests with Poisson arrivals. `MAX_INFLIGHT_REQUESTS` fit in the queue, so any 429 is a failure."""
        senders = [self._send_valid_request, self._send_invalid_request, self._send_abandoned_request]
        connector, arrival_time = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), time.monotonic()
        async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
            for index in range(round(seconds * requests_per_second)):
                arrival_time += self._random.expovariate(requests_per_second)
                await asyncio.sleep(arrival_time - time.monotonic())
                (send_request,) = self._random.choices(senders, [7, 2, 1])
                await self._inflight_requests.acquire()
                task = tasks.create_task(send_request(session, f"soak-{index}"))
                task.add_done_callback(lambda _: self._inflight_requests.release())

    async def send_burst(self, reload_bundle):
        """Pause the other traffic, call `reload_bundle`, and send `BURST_SIZE` requests at once to the new workers."""
        for _ in range(MAX_INFLIGHT_REQUESTS):
            await self._inflight_requests.acquire()
        await asyncio.to_thread(reload_bundle)
        request_ids = [f"burst-{len(self.burst_latencies) + index}" for index in range(BURST_SIZE)]
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            requests = (self._send_burst_request(session, request_id) for request_id in request_ids)
            statuses = await asyncio.gather(*requests)
        assert statuses.count(200) >= 64, f"{statuses.count(200)} requests of a burst succeeded; expected at least 64"
        for _ in range(MAX_INFLIGHT_REQUESTS):
            self._inflight_requests.release()

    async def run_slow_readers(self, seconds):
        """For `seconds`, keep one client stalled or reading too slowly. The service must disconnect each."""
        service, deadline = self._service, time.monotonic() + seconds
        for index in itertools.count():
            request_id = f"reader-{index}"

            def has_timed_out(request_id=request_id):
                return re.search(f'"request_id":"{request_id}".*"code":"slow_reader"', service.read_log())

            with ExitStack() as stack:
                async with self._inflight_requests:
                    headers = {"X-Request-Id": request_id}
                    connection = request_overlays(service, SLOW_READER_IMAGE, SLOW_READER_IMAGE_COUNT, headers)
                    response = await asyncio.to_thread(stack.enter_context(connection).getresponse)
                assert response.status == 200, request_id
                if index % 2:
                    await asyncio.sleep(SLOW_READ_SECONDS)
                assert not await asyncio.to_thread(read_at_rate, response, 150_000, has_timed_out), request_id
                assert has_timed_out(), request_id
            self.records[request_id] = RequestRecord("slowly read", SLOW_READER_IMAGE_COUNT, 200)
            if time.monotonic() > deadline:
                return

    async def _post_request(self, session, request_id, body, headers, **query):
        """Return the response's status and decoded JSON."""
        url, headers = self._service.url + ROUTE, headers | {"X-Request-Id": request_id}
        async with session.post(url, data=body, headers=headers, params=query) as response:
            assert response.headers["X-Request-Id"] == request_id
            return response.status, await response.json()

    def _check_response(self, request_id, image_indices, status, response):
        assert status == 200, (request_id, response)
        for index, actual in zip(image_indices, response["results"], strict=True):
            expected = self._expected_results[index]
            assert (actual["width"], actual["height"]) == (expected["width"], expected["height"]), request_id
            np.testing.assert_allclose(
                list_sorted_boxes(actual), list_sorted_boxes(expected), atol=0.1, err_msg=request_id
            )
            labels = {detection["label"] for detection in actual["detections"]}
            assert labels <= self._labels_by_digest[response["digest"]], request_id

    async def _send_burst_request(self, session, request_id):
        index, start_time = self._random.randrange(len(IMAGES)), time.monotonic()
        # The overlay makes the tiny model slow enough to be overloaded.
        status, response = await self._post_request(session, request_id, IMAGES[index], {}, threshold=0, overlay="true")
        self.burst_latencies.append(time.monotonic() - start_time)
        if status != 429:
            self._check_response(request_id, [index], status, response)
        self.records[request_id] = RequestRecord("rejected burst" if status == 429 else "served burst", 1, status)
        return status

    async def _send_valid_request(self, session, request_id):
        encoding = self._random.choice(["raw", "raw", "gzip", "multipart", "json"])
        image_count = 1 if encoding in ("raw", "gzip") else self._random.randint(1, 4)
        image_indices = self._random.sample(range(len(IMAGES)), image_count)
        body, headers = encode_request([IMAGES[index] for index in image_indices], encoding)
        query = {name: "true" for name in ("offsets", "overlay") if self._random.random() < 0.05}
        start_time = time.monotonic()
        status, response = await self._post_request(session, request_id, body, headers, threshold=0, **query)
        self.latencies.append(time.monotonic() - start_time)
        self._check_response(request_id, image_indices, status, response)
        self.records[request_id] = RequestRecord("valid", image_count, status)

    async def _send_invalid_request(self, session, request_id):
        body, headers, expected_status = self._random.choice(_INVALID_REQUESTS)
        status, response = await self._post_request(session, request_id, body, headers)
        assert status == expected_status, (request_id, response)
        self.records[request_id] = RequestRecord("invalid", 0, status)

    async def _send_abandoned_request(self, _, request_id):
        """Disconnect in the middle of the body, or within 20 ms of its end."""
        body = build_multipart_body(self._random.sample(IMAGES, 4))
        header_lines = [
            f"POST {ROUTE} HTTP/1.1",
            "Host: localhost",
            f"X-Request-Id: {request_id}",
            f"Content-Type: {body.content_type}",
            f"Content-Length: {len(body.content)}",
        ]
        _, writer = await asyncio.open_connection("127.0.0.1", self._service.client.base_url.port)
        writer.write("\r\n".join([*header_lines, "", ""]).encode())
        writer.write(body.content[: self._random.choice([1000, None, None])])
        await asyncio.sleep(self._random.uniform(0, 0.02))
        writer.close()
        await writer.wait_closed()
        self.records[request_id] = RequestRecord("abandoned", body.image_count, None)
