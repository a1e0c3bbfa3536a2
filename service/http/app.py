"""The ASGI application: the routes and their middleware."""

from fastapi import FastAPI, Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from deformserve.service.engine.engine import ModelEngine
from deformserve.service.http.auth import ApiKeyMiddleware
from deformserve.service.http.errors import build_error_response, register_error_handlers
from deformserve.service.http.inference import InferenceHandler
from deformserve.service.http.observability import ObservabilityMiddleware
from deformserve.service.http.routes.detect import DETECT_PATH, build_detect_route
from deformserve.service.http.routes.pages import build_page_routes
from deformserve.service.http.routes.status import build_status_routes
from deformserve.service.http.routes.v2 import build_v2_routes
from deformserve.service.observability.logs import BackgroundLogHandler
from deformserve.service.schemas.errors import RequestError, build_internal_error
from deformserve.service.settings import Settings


def build_api_routes(engine: ModelEngine, settings: Settings) -> list[Route]:
    """Return the routes that the OpenAPI document describes and that metrics label by path template."""
    handler = InferenceHandler(engine, settings)
    return [
        build_detect_route(engine, handler, settings),
        *build_v2_routes(engine, handler, settings),
        *build_status_routes(engine),
    ]


def _add_fast_path(app: FastAPI) -> ASGIApp:
    """Return `app`, with `POST /v1/detect` dispatched directly to its endpoint."""
    # Measured with a stub scheduler, FastAPI's middleware and routing raise a request from 104 to 139 us of CPU.
    detect = next(route.endpoint for route in app.routes if isinstance(route, Route) and route.path == DETECT_PATH)

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != DETECT_PATH or scope["method"] != "POST":
            return await app(scope, receive, send)
        try:
            response = await detect(Request(scope, receive))
        except RequestError as error:
            response = build_error_response(scope, error)
        except Exception:
            await build_error_response(scope, build_internal_error())(scope, receive, send)
            raise
        return await response(scope, receive, send)  # type: ignore[no-any-return]

    return dispatch_request


def create_app(engine: ModelEngine, settings: Settings, log: BackgroundLogHandler) -> ASGIApp:
    """Return the application that serves `engine`, and writes one line to `log` for each request."""
    api_routes = build_api_routes(engine, settings)
    # The endpoints stream raw bodies against `queue_mb`, which FastAPI can neither parse nor describe.
    fastapi_app = FastAPI(
        routes=[*api_routes, *build_page_routes(settings)],
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    register_error_handlers(fastapi_app)
    api_paths = frozenset(route.path for route in api_routes)
    engine.metrics.initialize_route_series(api_paths)
    app = _add_fast_path(fastapi_app)
    if settings.api_key is not None:
        app = ApiKeyMiddleware(app, settings.api_key)
    return ObservabilityMiddleware(app, engine.metrics, log, api_paths)
