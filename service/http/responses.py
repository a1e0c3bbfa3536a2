"""JSON responses, and inference responses, whose bytes count against `queue_mb` until they are sent."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deformserve.service.engine.admission import Reservation

_CHUNK_BYTES = 256 << 10


def build_json_response(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


class ResponseContent(NamedTuple):
    parts: Sequence[bytes]
    """The body is their concatenation."""
    media_type: str
    headers: Mapping[str, str] = {}


class ReservedResponse(Response):
    """Sends `content`, with no copy of a large body, and then releases `reservation`."""

    def __init__(self, content: ResponseContent, reservation: Reservation) -> None:
        self._parts, self._reservation = content.parts, reservation
        self._byte_count = sum(map(len, content.parts))
        super().__init__(
            headers={**content.headers, "content-length": str(self._byte_count)}, media_type=content.media_type
        )
        reservation.set_usage(0, self._byte_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._reservation:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            if self._byte_count <= _CHUNK_BYTES:
                return await send({"type": "http.response.body", "body": b"".join(self._parts)})
            for part in self._parts:
                for start in range(0, len(part), _CHUNK_BYTES):
                    chunk = memoryview(part)[start : start + _CHUNK_BYTES]
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    # The connection writes on the next loop iteration. Only after that can `send` see backpressure.
                    await asyncio.sleep(0)
            return await send({"type": "http.response.body"})
