"""Assigns an ID to each request, and records the request in the metrics and the log."""

import logging
import random
import re
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deformserve.service.observability.logs import BackgroundLogHandler, LogLine, request_id
from deformserve.service.observability.metrics import Metrics

logger = logging.getLogger(__name__)

ERROR_CODE_KEY = "deformserve.error_code"
"""The ASGI scope key of a failed request's error code. The message may quote client data, so it is not logged."""

_REQUEST_ID_HEADER = b"x-request-id"
_REQUEST_ID_PATTERN = re.compile(rb"[\w.:/+=-]{1,128}")
_POLLED_ROUTE_PREFIXES = ("/healthz", "/readyz", "/metrics", "/v2/health/")


def _resolve_request_id(scope: Scope) -> str:
    """Return the client's `X-Request-Id` if it is valid, so that logs can be correlated, or else a random ID."""
    for name, value in scope["headers"]:
        if name == _REQUEST_ID_HEADER and _REQUEST_ID_PATTERN.fullmatch(value):
            return str(value, "ascii")
    return f"{random.getrandbits(64):016x}"


class ObservabilityMiddleware:
    """ASGI middleware that sets `X-Request-Id`, and records each request's status and duration.

    Args:
        app: The wrapped application.
        metrics: Receives one observation for each request.
        log: Receives one line for each request.
        route_paths: The request paths that are used unchanged as the `route` label.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, log: BackgroundLogHandler, route_paths: frozenset[str]) -> None:
        self._app, self._metrics, self._log, self._route_paths = app, metrics, log, route_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status, response_time = time.perf_counter(), 500, None
        # Each request runs in a task with its own context, so the variable needs no reset.
        request_id.set(resolved_id := _resolve_request_id(scope))

        async def send_with_request_id(message: Message) -> None:
            nonlocal status, response_time
            if "status" in message:
                # The duration ends here, because the time to transfer the body depends on the client.
                status, response_time = message["status"], time.perf_counter()
                message["headers"] = [*message.get("headers", ()), (_REQUEST_ID_HEADER, resolved_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        finally:
            self._record_request(scope, resolved_id, status, (response_time or time.perf_counter()) - start_time)

    def _record_request(self, scope: Scope, resolved_id: str, status: int, duration_seconds: float) -> None:
        # Any other path is client input, which would make the cardinality of the `route` label unbounded.
        route = scope["path"] if scope["path"] in self._route_paths else getattr(scope.get("route"), "path", "other")
        self._metrics.observe_request(route, status, duration_seconds)
        if route.startswith(_POLLED_ROUTE_PREFIXES):
            level = logging.DEBUG
        else:
            level = logging.ERROR if status >= 500 else logging.INFO
        if logger.isEnabledFor(level):
            fields = {
                "request_id": resolved_id,
                "method": scope["method"],
                "route": route,
                "status": status,
                "ms": round(1e3 * duration_seconds, 1),
                "client": scope["client"] and scope["client"][0],
            }
            if ERROR_CODE_KEY in scope:
                fields["code"] = scope[ERROR_CODE_KEY]
            # Through `logger`, this line would take 10% of the API server process's CPU time for a request.
            self._log.enqueue_line(LogLine(time.time(), level, "Request", fields))
