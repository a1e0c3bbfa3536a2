"""The routes for model information, health checks and metrics."""

from typing import Literal

import msgspec
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.routing import Route

from deformserve.service.engine.engine import ModelEngine
from deformserve.service.http.responses import build_json_response
from deformserve.service.schemas.errors import NotReadyError
from deformserve.service.schemas.model_info import ModelList


class Health(msgspec.Struct):
    status: Literal["alive", "ready"]


def check_ready(engine: ModelEngine) -> None:
    """Raise `NotReadyError` if `engine` should receive no requests now."""
    if (reason := engine.not_ready_reason) is not None:
        raise NotReadyError("not_ready", reason)


def build_status_routes(engine: ModelEngine) -> list[Route]:
    async def list_models(_: Request) -> Response:
        return build_json_response(ModelList([engine.get_model_info()]))

    async def get_liveness(_: Request) -> Response:
        return build_json_response(Health("alive"))

    async def get_readiness(_: Request) -> Response:
        check_ready(engine)
        return build_json_response(Health("ready"))

    async def get_metrics(_: Request) -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/v1/models", list_models),
        Route("/healthz", get_liveness),
        Route("/readyz", get_readiness),
        Route("/metrics", get_metrics),
    ]
