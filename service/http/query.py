"""Parses the query string of `POST /v1/detect`."""

from functools import lru_cache

from starlette.datastructures import QueryParams

from deformserve.service.schemas.errors import build_parameter_error
from deformserve.service.schemas.params import DetectParams
from deformserve.service.schemas.validation import validate_params


def _split_pixel(text: str) -> list[str]:
    if len(coordinates := text.split(",")) != 2:
        raise build_parameter_error("pixel", f"expected x,y; got {text!r}")
    return coordinates


# Clients repeat a few query strings. FastAPI's own parsing would be 40% of the API process's CPU time.
@lru_cache(maxsize=64)
def parse_query(query_string: bytes) -> DetectParams:
    """Return the parameters in `query_string`, or raise `BadRequestError`."""
    query = QueryParams(query_string)
    values: dict[str, object] = {**query, "pixel": list(map(_split_pixel, query.getlist("pixel")))}
    if "detections" in query:
        values["detections"] = [rank for ranks in query.getlist("detections") for rank in ranks.split(",") if rank]
    return validate_params(values)
