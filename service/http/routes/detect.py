"""`POST /v1/detect`."""

import msgspec
from fastapi import Request, Response
from msgspec.structs import replace
from starlette.routing import Route

from deformserve.service.engine.admission import Reservation
from deformserve.service.engine.engine import DEFAULT_MODEL_NAME, InferenceResult, ModelEngine
from deformserve.service.engine.scheduler import Upload
from deformserve.service.http.accept import negotiate_image_format
from deformserve.service.http.bodies import MultipartReader, find_multipart_boundary, parse_body, stream_body
from deformserve.service.http.inference import InferenceHandler
from deformserve.service.http.query import parse_query
from deformserve.service.http.responses import ResponseContent
from deformserve.service.schemas.model_info import check_params
from deformserve.service.schemas.params import DetectParams
from deformserve.service.schemas.results import DetectResponse
from deformserve.service.settings import Settings

DETECT_PATH = "/v1/detect"


def _render_result(result: InferenceResult) -> ResponseContent:
    if result.params.response_image_format is not None:
        return ResponseContent(result.bodies, f"image/{result.params.response_image_format}")
    # Workers send encoded JSON, which is spliced into `results` with no decoding or copy.
    parts = [msgspec.json.encode(DetectResponse(result.model_name, result.digest, [])).removesuffix(b"]}")]
    for body in result.bodies:
        parts += body, b","
    parts[-1] = b"]}"
    return ResponseContent(parts, "application/json")


def build_detect_route(engine: ModelEngine, handler: InferenceHandler, settings: Settings) -> Route:
    max_images = settings.max_request_images

    async def detect_objects(request: Request) -> Response:
        headers, params = request.headers, parse_query(request.scope["query_string"])
        # The worker checks too, but only after the body has been uploaded and queued.
        check_params(params, engine.manifest.output_schema)

        async def read_request(reservation: Reservation) -> tuple[list[Upload], DetectParams]:
            content_type = headers.get("content-type", "")
            if (boundary := find_multipart_boundary(content_type)) is None:
                images = await handler.parse_whole_body(
                    request, lambda body: parse_body(body, content_type, max_images), reservation
                )
            else:
                reader = MultipartReader(boundary, max_images)
                await stream_body(request, reservation, settings, reader.write_chunk)
                images = reader.get_uploads()
            image_format = negotiate_image_format(headers.get("accept", ""), len(images))
            return images, params if image_format is None else replace(params, response_image_format=image_format)

        return await handler.handle_request(request, DEFAULT_MODEL_NAME, read_request, _render_result)

    return Route(DETECT_PATH, detect_objects, methods=["POST"])
