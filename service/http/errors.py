"""Error responses: `{"error": {"code", "message", ...}}`, or under /v2 that protocol's `{"error": message}`."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from deformserve.service.http.observability import ERROR_CODE_KEY
from deformserve.service.schemas.errors import RequestError, build_internal_error

# A message may quote the request body, and an error response does not count against `queue_mb`.
_MAX_MESSAGE_LENGTH = 8192


def _build_response(
    scope: Scope, status: int, headers: Mapping[str, str] | None = None, **error_fields: object
) -> Response:
    scope[ERROR_CODE_KEY] = error_fields["code"]
    is_v2_route = scope["path"].split("/")[1:2] == ["v2"]
    document = {"error": error_fields["message"] if is_v2_route else error_fields}
    return Response(msgspec.json.encode(document), status, headers, "application/json")


def build_error_response(scope: Scope, error: RequestError) -> Response:
    """Return the response for `error`, and store its code in `scope` for the request log."""
    # The traceback's frames form a reference cycle with the error, which would delay freeing the request's images.
    error.__traceback__ = None
    message = error.message[:_MAX_MESSAGE_LENGTH]
    return _build_response(scope, error.status, error.headers, code=error.code, message=message, **error.details)


def register_error_handlers(app: FastAPI) -> None:
    """Register exception handlers on `app`, so that every error response has this module's format."""

    @app.exception_handler(RequestError)
    async def handle_request_error(request: Request, error: RequestError) -> Response:
        return build_error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        return _build_response(request.scope, error.status_code, error.headers, code=code, message=error.detail)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return build_error_response(request.scope, build_internal_error())
