"""A closed-loop HTTP load generator: each connection sends a request when it has received the previous response."""

import asyncio
import base64
import itertools
import json
import statistics
import time
from typing import NamedTuple

import aiohttp
import loky
import uvloop

from tests.support.large_requests import MULTIPART_CONTENT_TYPE, encode_multipart


class Body(NamedTuple):
    content: bytes
    content_type: str = "image/jpeg"
    image_count: int = 1


class LoadResult(NamedTuple):
    images_per_second: float
    median_ms: float
    p99_ms: float
    total_image_count: int
    """Including the images of the warmup, and those that completed after the measured interval."""
    total_seconds: float
    """From the first request until the last response."""


def build_multipart_body(images):
    return Body(encode_multipart(images), MULTIPART_CONTENT_TYPE, len(images))


def build_json_body(images):
    content = json.dumps({"images": [base64.b64encode(image).decode() for image in images]}).encode()
    return Body(content, "application/json", len(images))


async def _send_requests(urls, bodies, connection_count, warmup_seconds, seconds):
    """Return each request's latency and image count, and its end time relative to the end of the warmup."""
    samples, body_cycle = [], itertools.cycle(bodies)
    start_time = time.perf_counter() + warmup_seconds
    deadline = start_time + seconds

    async def run_connection(session):
        while (send_time := time.perf_counter()) < deadline:
            body = next(body_cycle)
            headers = {"Content-Type": body.content_type}
            for url in urls:
                async with session.post(url, data=body.content, headers=headers) as response:
                    content = await response.read()
                    assert response.status == 200, (response.status, content[:300])
            end_time = time.perf_counter()
            samples.append((end_time - send_time, body.image_count, end_time - start_time))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_connection(session) for _ in range(connection_count)))
    return samples


def _run_client_process(*arguments):
    return uvloop.run(_send_requests(*arguments))


def apply_load(url, bodies, connection_count, seconds, warmup_seconds=2.0, mirror_url=None):
    """Post `bodies` in a cycle, and return the `LoadResult` of the `seconds` that follow `warmup_seconds`.

    Args:
        mirror_url: if given, each request is then repeated there, so that both servers have the same request rate.
    """
    urls = [url, mirror_url] if mirror_url else [url]
    assert all(target.startswith("http://127.0.0.1:") for target in urls), f"expected loopback URLs, got {urls}"
    process_count = 2 if connection_count > 1 and loky.cpu_count() >= 8 else 1
    executor = loky.get_reusable_executor(2, timeout=60)
    futures = [
        executor.submit(
            _run_client_process,
            urls,
            bodies[index::process_count],
            connection_count // process_count,
            warmup_seconds,
            seconds,
        )
        for index in range(process_count)
    ]
    samples = [sample for future in futures for sample in future.result()]
    latencies, image_counts, _ = zip(*(sample for sample in samples if 0 <= sample[2] < seconds), strict=True)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    total_image_count = sum(image_count for _, image_count, _ in samples)
    total_seconds = warmup_seconds + max(end_time for *_, end_time in samples)
    return LoadResult(
        sum(image_counts) / seconds, 1e3 * percentiles[49], 1e3 * percentiles[98], total_image_count, total_seconds
    )
