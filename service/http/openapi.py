"""The OpenAPI document. Schemas and query parameters are derived from their types; operations are listed here."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from deformserve.service.engine.engine import DEFAULT_MODEL_NAME
from deformserve.service.http.auth import requires_api_key
from deformserve.service.http.bodies import JsonBody
from deformserve.service.http.examples import BODY_EXAMPLES, QUERY_EXAMPLES
from deformserve.service.http.routes import v2
from deformserve.service.http.routes.detect import DETECT_PATH
from deformserve.service.http.routes.status import Health
from deformserve.service.http.tensors import (
    JSON_LENGTH_HEADER,
    MODEL_VERSION,
    InferRequest,
    InferResponse,
    OutputParameters,
)
from deformserve.service.schemas.errors import ERROR_CLASS_BY_STATUS
from deformserve.service.schemas.model_info import LayerInfo, ModelList, WorkerInfo
from deformserve.service.schemas.params import MAX_RESPONSE_MB, PARAMETERS
from deformserve.service.schemas.results import DetectResponse, ErrorBody, ErrorDetail
from deformserve.service.schemas.validation import QUERY_MODEL
from deformserve.service.settings import MEGABYTE, Settings

Json = dict[str, Any]


class V2ErrorBody(msgspec.Struct):
    """Every error under /v2."""

    error: str


# Generated clients name their classes after the schemas, so these names are API. Other schemas have their class's name.
_SCHEMA_NAME_BY_CLASS_NAME = {
    DetectResponse.__name__: "Answer",
    ErrorDetail.__name__: "Problem",
    JsonBody.__name__: "JsonBody",
    LayerInfo.__name__: "Layer",
    ModelList.__name__: "Models",
    OutputParameters.__name__: "OutputChoices",
    V2ErrorBody.__name__: "InferenceError",
    WorkerInfo.__name__: "Worker",
}

ERRORS_BY_STATUS = {
    400: (
        "A parameter, the body or an image is invalid.",
        ["bad_parameter", "pixel_outside_photo", "bad_encoding", "bad_json", "bad_base64", "bad_multipart",
         "unknown_part", "no_images", "empty_image", "damaged_image"],
    ),
    401: ("The API key is missing or invalid.", ["missing_key", "wrong_key"]),
    404: ("The model or version is unknown.", ["not_found"]),
    406: ("An image response was requested for several images.", ["one_picture_only"]),
    408: ("Reading the body timed out.", ["slow_body"]),
    413: (
        "The request or its response exceeds a limit.",
        ["body_too_large", "too_many_images", "too_many_pixels", "answer_too_large"],
    ),
    415: ("The image format or content encoding is unsupported.", ["unsupported_image", "unsupported_encoding"]),
    429: ("The queue is full.", ["overloaded"]),
    500: ("The model or the server failed on an image.", ["worker_crashed", "non_finite_output", "internal_error"]),
    503: ("No worker is ready.", ["not_ready"]),
    504: ("Inference timed out.", ["timed_out"]),
}  # fmt: skip
"""The description of each status, and its error codes under /v1."""

_INFERENCE_ERROR_STATUSES = (400, 408, 413, 415, 429, 500, 504)
_STRING = {"schema": {"type": "string"}}
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_MULTIPART_SCHEMA = {
    "type": "object",
    "properties": {"file": {"type": "array", "items": _BINARY["schema"]}},
    "required": ["file"],
}
_CONTENT_ENCODING_HEADER = {
    "name": "Content-Encoding",
    "in": "header",
    "description": "The body's compression. The size limit applies to the decompressed body.",
    "schema": {"type": "string", "enum": ["identity", "gzip", "deflate"]},
}
_JSON_LENGTH = {
    "description": "The bytes of JSON before the binary tensors. In a request, 0 means that the body is one raw image.",
    "schema": {"type": "integer", "minimum": 0},
}
_PATH_PARAMETERS = {
    "name": {
        "description": f"The model's name, or `{DEFAULT_MODEL_NAME}` for the served model.",
        "example": DEFAULT_MODEL_NAME,
    },
    "version": {"description": "There is one version.", "example": MODEL_VERSION},
}


def _build_query_parameters() -> list[Json]:
    schemas, parameters = QUERY_MODEL.model_json_schema()["properties"], {}
    for name, _, default, spec in PARAMETERS.values():
        schema = schemas[name]
        # Swagger UI and generated clients send every default.
        if default in (None, ()) or spec.is_presence_significant:
            del schema["default"]
        if name in QUERY_EXAMPLES:
            # Swagger UI would send an example on the parameter itself with every request.
            schema["examples"] = [QUERY_EXAMPLES[name]]
        parameters[name] = {"name": name, "in": "query", "description": spec.description, "schema": schema}
    # As `parse_query` reads them: detections=0,2 and pixel=1,2&pixel=3,4.
    parameters["detections"]["explode"] = False
    schemas["pixel"]["items"] = {"type": "string", "pattern": "^.+,.+$"}
    return list(parameters.values())


class _DocumentBuilder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paths: dict[str, Json] = {}
        self._body_types: list[type] = []

    def describe_json(self, body_type: type, example: object = None) -> Json:
        """Return the content object of a JSON body, and add `body_type` to the component schemas."""
        self._body_types.append(body_type)
        example = example or BODY_EXAMPLES.get(body_type)
        media_type = {"schema": {"$ref": f"#/components/schemas/{body_type.__name__}"}}
        return {"application/json": media_type | ({"example": example} if example else {})}

    def _describe_error(self, path: str, status: int) -> Json:
        description, codes = ERRORS_BY_STATUS[status]
        if path.startswith("/v2"):
            content = self.describe_json(V2ErrorBody, V2ErrorBody(description))
        else:
            content = self.describe_json(ErrorBody, {"error": {"code": codes[0], "message": description}})
            description += f" Codes: {', '.join(f'`{code}`' for code in codes)}."
        headers = {name: {**_STRING, "example": value} for name, value in ERROR_CLASS_BY_STATUS[status].headers.items()}
        return {"description": description, "content": content, "headers": headers}

    def add_operation(
        self,
        path: str,
        operation_id: str,
        summary: str,
        response: Json | type,
        error_statuses: Iterable[int] = (),
        response_headers: Json | None = None,
        **fields: Any,
    ) -> None:
        """Add the operation of `path`: a POST if `fields` has a `requestBody`, and otherwise a GET.

        Args:
            response: the content object of status 200, or the type of its JSON body.
            fields: other fields of the operation object.
        """
        requires_key = self._settings.api_key is not None and requires_api_key(path)
        path_parameters = [
            {"name": name, "in": "path", "required": True, **_STRING, **parameter}
            for name, parameter in _PATH_PARAMETERS.items()
            if f"{{{name}}}" in path
        ]
        statuses = sorted([*error_statuses, *[401] * requires_key, *[404] * bool(path_parameters)])
        content = self.describe_json(response) if isinstance(response, type) else response
        success = {"description": "Success.", "content": content, "headers": response_headers or {}}
        self._paths[path] = {
            "post" if "requestBody" in fields else "get": {
                "operationId": operation_id,
                "summary": summary,
                "tags": ["Open Inference Protocol" if path.startswith("/v2") else "deformserve"],
                **fields,
                "parameters": path_parameters + fields.get("parameters", []),
                "responses": {"200": success} | {str(code): self._describe_error(path, code) for code in statuses},
                "security": [{"key": []}] * requires_key,
            }
        }

    def build_document(self) -> Json:
        _, schemas = msgspec.json.schema_components(self._body_types, ref_template="#/components/schemas/{name}")
        settings = self._settings
        description = (
            f"A request can have up to {settings.max_body_bytes // MEGABYTE} MB and"
            f" {settings.max_request_images} images, each of up to {settings.max_megapixels:g} megapixels."
            f" A response can have up to {MAX_RESPONSE_MB} MB, divided equally among the images."
            " Every coordinate is (x, y) in pixels of the oriented image."
        )
        key_scheme = {"type": "http", "scheme": "bearer", "description": "The service's DEFORMSERVE_API_KEY."}
        return {
            "openapi": "3.1.0",
            "info": {"title": "deformserve", "version": version("deformserve"), "description": description},
            # Relative to this document, so that it is valid under a proxy's path prefix.
            "servers": [{"url": "."}],
            "paths": self._paths,
            "components": {"schemas": schemas} | ({"securitySchemes": {"key": key_scheme}} if settings.api_key else {}),
        }


def _add_v1_operations(builder: _DocumentBuilder) -> None:
    add_operation, describe_json = builder.add_operation, builder.describe_json
    request_content = {"multipart/form-data": {"schema": _MULTIPART_SCHEMA}, "application/octet-stream": _BINARY}
    add_operation(
        DETECT_PATH,
        "detect",
        "Detect objects in images, and show the sampling points and bins",
        describe_json(DetectResponse) | {"image/jpeg": _BINARY, "image/png": _BINARY},
        (*_INFERENCE_ERROR_STATUSES, 406),
        description="A raw image may have any content type. With `Accept: image/png` or `image/jpeg`, the response for"
        " one image is its overlay. To see it at /docs, set the 200 response's media type to one of these.",
        parameters=[*_build_query_parameters(), _CONTENT_ENCODING_HEADER],
        requestBody={"required": True, "content": request_content | describe_json(JsonBody)},
    )
    add_operation("/v1/models", "models", "Describe the model and its workers", ModelList)
    add_operation("/healthz", "alive", "Check that the API server is alive", describe_json(Health, Health("alive")))
    add_operation("/readyz", "ready", "Check that a worker is ready", describe_json(Health, Health("ready")), [503])
    add_operation("/metrics", "metrics", "Get Prometheus metrics", {"text/plain": _STRING})


def _add_v2_operations(builder: _DocumentBuilder) -> None:
    add_operation, describe_json = builder.add_operation, builder.describe_json
    add_operation("/v2", "server_metadata", "Get the server's name and extensions", v2.ServerMetadata)
    add_operation("/v2/health/live", "server_live", "Check that the server is alive", v2.ServerLive)
    add_operation("/v2/health/ready", "server_ready", "Check that the server is ready", v2.ServerReady, [503])
    binary_content = {"application/octet-stream": _BINARY}
    for path, prefix in zip(v2.MODEL_PATHS, ("model", "version"), strict=True):
        add_operation(path, f"{prefix}_metadata", "List the inputs and outputs", v2.ModelMetadata)
        add_operation(f"{path}/config", f"{prefix}_config", "Get the configuration in Triton's format", v2.ModelConfig)
        add_operation(f"{path}/ready", f"{prefix}_ready", "Check that the model is ready", v2.ModelReady, [503])
        add_operation(
            f"{path}/infer",
            f"{prefix}_infer",
            "Detect objects in images",
            describe_json(InferResponse) | binary_content,
            _INFERENCE_ERROR_STATUSES,
            response_headers={JSON_LENGTH_HEADER: _JSON_LENGTH},
            description="A binary body is the same JSON, followed by the tensors that have a `binary_data_size`."
            " They are little-endian, and each element of `image` is a 4-byte length and then the encoded image.",
            parameters=[{"name": JSON_LENGTH_HEADER, "in": "header", **_JSON_LENGTH}, _CONTENT_ENCODING_HEADER],
            requestBody={"required": True, "content": describe_json(InferRequest) | binary_content},
        )


def encode_openapi_document(settings: Settings) -> str:
    """Return the OpenAPI document as JSON, with the limits and the authentication of `settings`."""
    builder = _DocumentBuilder(settings)
    _add_v1_operations(builder)
    _add_v2_operations(builder)
    # msgspec has no option to name a schema. The class name appears as a key, as a title and at the end of each $ref.
    return re.sub(
        r'(?<=["/])\w+(?=")',
        lambda match: _SCHEMA_NAME_BY_CLASS_NAME.get(match[0], match[0]),
        msgspec.json.encode(builder.build_document()).decode(),
    )
