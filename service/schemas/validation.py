"""Validates a caller's values into `DetectParams`. It is a separate module because pydantic is slow to import."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from deformserve.service.schemas.errors import build_parameter_error
from deformserve.service.schemas.params import PARAMETERS, DetectParams, ParameterSpec


def _constrain_numbers(annotation: Any, spec: ParameterSpec) -> Any:
    """Return `annotation` with the range of `spec` on every int and float in it."""
    if get_origin(annotation) is tuple:
        return tuple[*(_constrain_numbers(item, spec) for item in get_args(annotation))]  # type: ignore[misc]
    if annotation is float:
        return Annotated[float, Field(ge=spec.minimum, le=spec.maximum, allow_inf_nan=False)]
    return Annotated[int, Field(ge=spec.minimum, le=spec.maximum)] if annotation is int else annotation


def _build_query_model() -> type[BaseModel]:
    definitions: dict[str, Any] = {
        query_name: (_constrain_numbers(value_type, spec), Field(default, max_length=spec.max_length))
        for query_name, value_type, default, spec in PARAMETERS.values()
    }
    # A misspelled parameter would otherwise be silently ignored.
    return create_model("DetectQuery", __config__=ConfigDict(extra="forbid"), **definitions)


QUERY_MODEL = _build_query_model()
"""The parameters by query name, as a pydantic model."""


def validate_params(values: Mapping[str, object]) -> DetectParams:
    """Return `values` as `DetectParams`, or raise `BadRequestError` for the first invalid one.

    Args:
        values: by query name. A number or a boolean may be given as a string.
    """
    try:
        query = QUERY_MODEL.model_validate({"overlay": "view" in values, **values})
    except ValidationError as error:
        first_error = error.errors()[0]
        is_unknown = first_error["type"] == "extra_forbidden"
        reason = (
            "unknown parameter" if is_unknown else f"{first_error['msg']}; got {reprlib.repr(first_error['input'])}"
        )
        raise build_parameter_error(str(first_error["loc"][0]), reason) from None
    return DetectParams(**{name: getattr(query, parameter.query_name) for name, parameter in PARAMETERS.items()})
