"""A worker with decode processes."""

import asyncio
import ctypes
from contextlib import asynccontextmanager

import psutil
import pytest
import uvloop
from PIL import Image

from deformserve.service.engine.engine import open_engine
from deformserve.service.engine.placement import Placement
from deformserve.service.engine.scheduler import Upload
from deformserve.service.schemas.errors import RequestError
from deformserve.service.schemas.params import DetectParams
from deformserve.service.settings import Settings
from tests.support.images import encode_image, make_image

PR_SET_CHILD_SUBREAPER = 36
PROCESS_COUNT = 3
JPEG_IMAGES = [
    encode_image(make_image(seed, size), "JPEG") for seed, size in enumerate([(160, 120), (90, 200), (128, 128)] * 8)
]


@asynccontextmanager
async def start_engine(bundle, process_count=PROCESS_COUNT):
    """Yield a ready engine and its worker process. Its model has one thread, so that results are reproducible."""

    class FixedPlacement(Placement):
        decode_process_count = process_count

    settings = Settings(runtime="onnx", precision="fp32", max_megapixels=4)
    other_children = set(psutil.Process().children())
    async with open_engine(bundle, [FixedPlacement(None, None, 1, 1)], settings) as engine:
        await engine.started
        (worker,) = set(psutil.Process().children()) - other_children
        yield engine, worker


async def infer_image(engine, image, **params):
    """Return the serialized result, or the error's code and message."""
    try:
        return (await engine.infer("default", [Upload(None, image)], DetectParams(0, **params))).bodies[0]
    except RequestError as error:
        return error.code, error.message


def infer_images(engine, images):
    return asyncio.gather(*(infer_image(engine, image) for image in images))


def count_replies(decode_processes):
    """Return the number of images that the processes have received, because each reply is one write."""
    return sum(process.io_counters().write_count for process in decode_processes)


async def wait_for_metric(engine, name, expected):
    async with asyncio.timeout(120):
        while engine.metrics.registry.get_sample_value(f"deformserve_{name}") != expected:
            await asyncio.sleep(0.01)


@pytest.fixture
def adopt_orphans():
    """Make this process the parent of its orphaned descendants, as a container's PID 1 is."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    yield
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)


def test_decode_pool_gives_the_results_and_errors_of_threads(bundle):
    requests = [(image, {}) for image in JPEG_IMAGES] + [
        (encode_image(make_image().convert("LA")), {}),
        (JPEG_IMAGES[0], {"offsets": True, "overlay": True}),
        # Over a process's share of the pixel budget, over the size of a slot, and over `max_megapixels`.
        (encode_image(Image.new("RGB", (1200, 1000), "red")), {}),
        (encode_image(make_image(), "BMP"), {}),
        (encode_image(Image.new("1", (3000, 2000))), {}),
        (JPEG_IMAGES[0][:-300], {}),
        (b"", {}),
        (JPEG_IMAGES[0], {"pixels": ((500, 1),)}),
        (JPEG_IMAGES[0], {"layer": "unknown"}),
    ]

    async def run_requests(process_count):
        async with start_engine(bundle, process_count) as (engine, worker):
            assert len(worker.children()) == process_count
            return await asyncio.gather(*(infer_image(engine, image, **params) for image, params in requests))

    expected = uvloop.run(run_requests(0))
    error_codes = [outcome[0] for outcome in expected if isinstance(outcome, tuple)]
    assert error_codes == ["too_many_pixels", "damaged_image", "empty_image", "pixel_outside_photo", "bad_parameter"]
    assert uvloop.run(run_requests(PROCESS_COUNT)) == expected


def test_decode_pool_frees_the_slots_of_failed_and_cancelled_jobs(bundle):
    async def run_requests():
        async with start_engine(bundle) as (engine, worker):
            await infer_images(engine, [b"text"] * 20)
            await asyncio.gather(*(infer_image(engine, image, layer="unknown") for image in JPEG_IMAGES))
            for process in (decode_processes := worker.children()):
                process.suspend()
            uploads = [Upload(None, image) for image in JPEG_IMAGES]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.infer("default", uploads, DetectParams()), 0.2)
            await wait_for_metric(engine, "queue_depth", 0)
            for process in decode_processes:
                process.resume()
            await wait_for_metric(engine, "queue_bytes", 0)
            initial_count = count_replies(decode_processes)
            await infer_images(engine, JPEG_IMAGES)
            assert count_replies(decode_processes) - initial_count == len(JPEG_IMAGES)

    uvloop.run(run_requests())


@pytest.mark.usefixtures("adopt_orphans")
def test_killed_decode_process_loses_no_request_and_leaves_no_orphan(bundle):
    async def run_requests():
        other_processes = set(psutil.Process().children())
        async with start_engine(bundle) as (engine, worker):
            expected = await infer_images(engine, JPEG_IMAGES)
            for process in (decode_processes := worker.children()):
                process.suspend()
            pending_results = infer_images(engine, JPEG_IMAGES)
            await wait_for_metric(engine, "queue_depth", len(JPEG_IMAGES))
            decode_processes[0].kill()
            assert await pending_results == expected
            await wait_for_metric(engine, "worker_restarts_total", 1)
            assert not any(process.is_running() for process in (worker, *decode_processes))
        assert set(psutil.Process().children()) <= other_processes

    uvloop.run(run_requests())
