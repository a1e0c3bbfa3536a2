"""Adapts an HTTP request to `ModelEngine.infer`, for every inference route."""

import asyncio
from collections.abc import Awaitable, Callable

from fastapi import Request, Response

from deformserve.service.engine.admission import Reservation
from deformserve.service.engine.engine import InferenceResult, ModelEngine
from deformserve.service.engine.scheduler import Upload
from deformserve.service.http.bodies import read_body
from deformserve.service.http.connections import DISCONNECTED_KEY
from deformserve.service.http.responses import ReservedResponse, ResponseContent
from deformserve.service.schemas.params import DetectParams
from deformserve.service.settings import MEGABYTE, Settings

# A body of this size takes milliseconds to parse, which would block the event loop.
_LARGE_BODY_BYTES = 4 * MEGABYTE

RequestReader = Callable[[Reservation], Awaitable[tuple[list[Upload], DetectParams]]]
ResultRenderer = Callable[[InferenceResult], ResponseContent]


class InferenceHandler:
    def __init__(self, engine: ModelEngine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        # Parsing copies a body, so large ones are parsed one at a time. In parallel they would contend for the GIL.
        self._parsing_lock = asyncio.Lock()

    async def handle_request(
        self, request: Request, model_name: str, read_request: RequestReader, render_result: ResultRenderer
    ) -> Response:
        """Run `request` under one reservation, from the first byte of its body until its response is sent.

        Args:
            read_request: reads the body under the reservation, as images and parameters in the route's protocol.
            render_result: converts the engine's result to the response, in the same protocol.
        """
        reservation = self._engine.create_reservation()
        try:
            images, params = await read_request(reservation)
            inference = self._engine.infer(
                model_name, images, params, reservation=reservation, disconnected=request.scope[DISCONNECTED_KEY]
            )
            # Otherwise each image would stay in memory, uncounted, after its result has arrived.
            del images
            return ReservedResponse(render_result(await inference), reservation)
        except BaseException:
            reservation.release()
            raise

    async def parse_whole_body[Parsed](
        self, request: Request, parse_body: Callable[[bytes], Parsed], reservation: Reservation
    ) -> Parsed:
        """Read the body of `request` under `reservation`, and return the result of `parse_body`."""
        body = await read_body(request, reservation, self._settings)
        if len(body) < _LARGE_BODY_BYTES:
            return parse_body(body)
        async with self._parsing_lock:
            return await asyncio.to_thread(parse_body, body)
