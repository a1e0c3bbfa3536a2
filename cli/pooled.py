"""A detector that runs the service's engine, with no HTTP."""

import math
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

import msgspec
from anyio.from_thread import start_blocking_portal

from deformserve.client import Choices, Detector, Model, Result
from deformserve.service.default_bundle import find_bundle
from deformserve.service.engine.engine import DEFAULT_MODEL_NAME, ModelEngine, open_engine
from deformserve.service.engine.placement import compute_placements
from deformserve.service.engine.scheduler import Upload
from deformserve.service.schemas.params import convert_choices
from deformserve.service.schemas.validation import validate_params
from deformserve.service.settings import Settings

# The command is the engine's only caller, and `concurrency` bounds its queue. A rejection would only fail the run.
_UNLIMITED_QUEUE = {
    "queue_images": sys.maxsize,
    "queue_mb": sys.maxsize,
    "queue_seconds": math.inf,
    "request_timeout": math.inf,
}


class PooledDetector(Detector):
    """Uses a pool of worker processes, so it batches on every GPU, and an image cannot crash the command."""

    def __init__(self, settings: Settings) -> None:
        placements = compute_placements(settings)
        bundle_directory = find_bundle(settings, placements[0].gpu)
        self.concurrency = sum(placement.max_inflight_jobs for placement in placements)

        @asynccontextmanager
        async def open_ready_engine() -> AsyncIterator[ModelEngine]:
            async with open_engine(
                bundle_directory, placements, settings.model_copy(update=_UNLIMITED_QUEUE)
            ) as engine:
                await engine.started
                yield engine

        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal(backend_options={"use_uvloop": True}))
            # Cancels the requests in flight, which would otherwise wait forever for the stopped workers.
            stack.callback(self._portal.call, self._portal.stop, True)
            self._engine = stack.enter_context(self._portal.wrap_async_context_manager(open_ready_engine()))
            self._exit_stack = stack.pop_all()

    def model(self) -> Model:
        return self._engine.get_model_info()

    def close(self) -> None:
        self._exit_stack.close()

    def _detect_encoded(self, encoded_image: bytes, choices: Choices) -> Result:
        params = validate_params(convert_choices(choices))
        result = self._portal.call(self._engine.infer, DEFAULT_MODEL_NAME, [Upload(None, encoded_image)], params)
        return msgspec.json.decode(result.bodies[0], type=Result)
