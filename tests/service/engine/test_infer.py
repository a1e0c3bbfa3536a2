"""`ModelEngine.infer`, with a real worker and no HTTP."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager

import msgspec
import psutil
import pytest
import uvloop

from deformserve.export.bundle import read_manifest
from deformserve.service.engine.engine import open_engine
from deformserve.service.engine.placement import compute_placements
from deformserve.service.engine.scheduler import Upload
from deformserve.service.schemas.errors import (
    ClientDisconnectedError,
    InferenceTimeoutError,
    ModelNotFoundError,
    OverloadedError,
    UnsupportedMediaTypeError,
)
from deformserve.service.schemas.params import DetectParams
from deformserve.service.schemas.results import Result
from deformserve.service.settings import Settings
from tests.support.images import make_encoded_image

IMAGES = [Upload("a.png", make_encoded_image(0, (160, 120))), Upload(None, make_encoded_image(1, (90, 200)))]


@asynccontextmanager
async def start_engine(bundle, **overrides):
    """Yield a ready engine and its worker process."""
    settings = Settings(device="cpu", workers=1, runtime="onnx", precision="fp32", **overrides)
    other_children = set(psutil.Process().children())
    async with open_engine(bundle, compute_placements(settings), settings) as engine:
        await engine.started
        (worker,) = (child for child in psutil.Process().children() if child not in other_children)
        yield engine, worker


def get_metric(engine, name):
    return engine.metrics.registry.get_sample_value(f"deformserve_{name}")


async def wait_for_empty_queue(engine):
    async with asyncio.timeout(120):
        while get_metric(engine, "queue_depth") or get_metric(engine, "queue_bytes"):
            await asyncio.sleep(0.01)


def test_infer_returns_results_in_order_and_releases_its_reservation(bundle):
    async def run_requests():
        async with start_engine(bundle, queue_images=2) as (engine, _):
            for model_name in ("default", "tiny"):
                result = await engine.infer(model_name, IMAGES, DetectParams(threshold=0))
                assert (result.model_name, result.digest) == ("tiny", read_manifest(bundle).digest)
                results = [msgspec.json.decode(body, type=Result) for body in result.bodies]
                assert [(image.name, image.width) for image in results] == [("a.png", 160), (None, 90)]
                assert get_metric(engine, "queue_bytes") == 0
            with engine.create_reservation() as reservation:
                result = await engine.infer("tiny", IMAGES, DetectParams(), reservation=reservation)
                assert get_metric(engine, "queue_bytes") == sum(map(len, result.bodies))
            with pytest.raises(ModelNotFoundError):
                await engine.infer("other", IMAGES, DetectParams())
            with pytest.raises(OverloadedError, match="4 requested, queue_images is 2"):
                await engine.infer("tiny", IMAGES * 2, DetectParams())
            with pytest.raises(UnsupportedMediaTypeError, match="image 1"):
                await engine.infer("tiny", [IMAGES[0], Upload(None, b"text")], DetectParams())
            await wait_for_empty_queue(engine)

    uvloop.run(run_requests())


def test_infer_aborts_on_timeout_cancellation_and_disconnection(bundle):
    async def run_requests():
        async with start_engine(bundle, request_timeout=1, heartbeat_timeout=600) as (engine, worker):
            worker.suspend()
            with pytest.raises(InferenceTimeoutError, match="request_timeout is 1 s"):
                await engine.infer("tiny", IMAGES, DetectParams())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(engine.infer("tiny", IMAGES, DetectParams()), 0.01)
            with pytest.raises(ClientDisconnectedError):
                await engine.infer("tiny", IMAGES, DetectParams(), disconnected=asyncio.create_task(asyncio.sleep(0)))
            assert get_metric(engine, "queue_depth") == 0
            worker.resume()
            await wait_for_empty_queue(engine)
            assert get_metric(engine, "images_total") == 0

    uvloop.run(run_requests())


def test_engine_imports_no_web_framework():
    program = "import sys, deformserve.service.engine.engine; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"fastapi", "starlette", "uvicorn", "deformserve.service.http"}.isdisjoint(modules)
