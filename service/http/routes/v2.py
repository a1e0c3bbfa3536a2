"""The routes of the Open Inference Protocol, which Triton and KServe clients use."""

from functools import partial
from importlib.metadata import version
from typing import Literal, Self

from fastapi import Request, Response
from msgspec import Struct
from starlette.routing import Match, Route
from starlette.types import Scope

from deformserve.service.engine.engine import InferenceResult, ModelEngine
from deformserve.service.engine.scheduler import Upload
from deformserve.service.http.inference import InferenceHandler
from deformserve.service.http.responses import ResponseContent, build_json_response
from deformserve.service.http.routes.status import check_ready
from deformserve.service.http.tensors import (
    IMAGE_INPUT,
    JSON_LENGTH_HEADER,
    MODEL_VERSION,
    OUTPUTS,
    PARAMETER_HINT,
    RequestOptions,
    TensorMetadata,
    encode_infer_response,
    parse_infer_request,
)
from deformserve.service.schemas.errors import ModelNotFoundError, build_parameter_error
from deformserve.service.schemas.params import PARAMETERS, DetectParams
from deformserve.service.settings import Settings

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_PLATFORM = "deformserve"
_V1_QUERY_NAMES = frozenset(parameter.query_name for parameter in PARAMETERS.values())


class ServerMetadata(Struct):
    name: str
    version: str
    extensions: list[str]


class ServerLive(Struct):
    live: Literal[True]


class ServerReady(Struct):
    ready: Literal[True]


class ModelReady(ServerReady):
    name: str


class ModelMetadata(Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(Struct):
    name: str
    data_type: str
    dims: list[int]

    @classmethod
    def from_metadata(cls, tensor: TensorMetadata) -> Self:
        return cls(tensor.name, "TYPE_STRING" if tensor is IMAGE_INPUT else f"TYPE_{tensor.datatype}", tensor.shape)


class ModelConfig(Struct):
    """The metadata in Triton's format. A `max_batch_size` of 0 means that `dims` includes the batch axis."""

    name: str
    platform: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]


class _ModelRoute(Route):
    """Sets `scope["route"]`, as FastAPI's routes do, so that metrics are labeled with the path template."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        return match, {**child_scope, "route": self}


def build_v2_routes(engine: ModelEngine, handler: InferenceHandler, settings: Settings) -> list[Route]:
    server_metadata = ServerMetadata(_PLATFORM, version("deformserve"), ["binary_tensor_data", "model_configuration"])

    def get_model_name(request: Request) -> str:
        """Return the model name in the path, or raise `ModelNotFoundError`."""
        model_name: str = request.path_params["name"]
        engine.check_model_name(model_name)
        if (model_version := request.path_params.get("version", MODEL_VERSION)) != MODEL_VERSION:
            raise ModelNotFoundError("not_found", f"unknown version `{model_version}`: expected {MODEL_VERSION}")
        return model_name

    async def get_server_metadata(_: Request) -> Response:
        return build_json_response(server_metadata)

    async def get_server_liveness(_: Request) -> Response:
        return build_json_response(ServerLive(True))

    async def get_server_readiness(_: Request) -> Response:
        check_ready(engine)
        return build_json_response(ServerReady(True))

    async def get_model_metadata(request: Request) -> Response:
        outputs = list(OUTPUTS.values())
        return build_json_response(
            ModelMetadata(get_model_name(request), [MODEL_VERSION], _PLATFORM, [IMAGE_INPUT], outputs)
        )

    async def get_model_config(request: Request) -> Response:
        inputs = [TensorConfig.from_metadata(IMAGE_INPUT)]
        outputs = list(map(TensorConfig.from_metadata, OUTPUTS.values()))
        return build_json_response(ModelConfig(get_model_name(request), _PLATFORM, 0, inputs, outputs))

    async def get_model_readiness(request: Request) -> Response:
        model_name = get_model_name(request)
        check_ready(engine)
        return build_json_response(ModelReady(True, model_name))

    async def run_inference(request: Request) -> Response:
        model_name = get_model_name(request)
        # Other query parameters are ignored, because they may be for a proxy.
        for query_name in request.query_params.keys() & _V1_QUERY_NAMES:
            raise build_parameter_error(query_name, f"/v2 does not accept it in the query string. {PARAMETER_HINT}")
        options: RequestOptions

        def parse_request(body: bytes) -> tuple[list[Upload], DetectParams]:
            nonlocal options
            images, options = parse_infer_request(
                body, request.headers.get(JSON_LENGTH_HEADER), settings.max_request_images
            )
            return images, DetectParams(threshold=options.threshold)

        def render_result(result: InferenceResult) -> ResponseContent:
            document, binary_tensors = encode_infer_response(options, model_name, result.digest, result.bodies)
            if not binary_tensors:
                return ResponseContent([document], "application/json")
            headers = {JSON_LENGTH_HEADER: str(len(document))}
            return ResponseContent([document, *binary_tensors], "application/octet-stream", headers)

        read_request = partial(handler.parse_whole_body, request, parse_request)
        return await handler.handle_request(request, model_name, read_request, render_result)

    model_endpoints = {"": get_model_metadata, "/config": get_model_config, "/ready": get_model_readiness}
    return [
        *(_ModelRoute(f"{path}/infer", run_inference, methods=["POST"]) for path in MODEL_PATHS),
        Route("/v2", get_server_metadata),
        Route("/v2/health/live", get_server_liveness),
        Route("/v2/health/ready", get_server_readiness),
        *(_ModelRoute(path + suffix, endpoint) for path in MODEL_PATHS for suffix, endpoint in model_endpoints.items()),
    ]
