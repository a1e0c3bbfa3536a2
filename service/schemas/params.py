"""The parameters of a detection request.

`DetectParams` declares their names, types, defaults, limits and descriptions. Validation, the OpenAPI document and the
options of `deformserve detect` are derived from it, through `PARAMETERS`.
"""

from collections.abc import Sequence
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin

from msgspec import Struct
from msgspec.structs import fields

ImageFormat = Literal["jpeg", "png"]
View = Literal["overview", "boxes", "sampling", "points", "bins", "pyramid", "dilation", "photo"]

MAX_OVERLAY_SIDE = 4096
MAX_RESPONSE_MB = 256
"""Divided equally among the images of a request."""

# With more detections highlighted, their bins and points would occlude the image.
_DEFAULT_HIGHLIGHT_COUNTS: dict[View, int] = {"overview": 5, "sampling": 1, "points": 1, "bins": 1, "pyramid": 1}


class ParameterSpec(Struct, frozen=True):
    """Marks a field of `DetectParams` as one that callers can set."""

    description: str
    minimum: int | None = None
    """Inclusive, as is `maximum`. In a tuple, both apply to every number."""
    maximum: int | None = None
    max_length: int | None = None
    query_name: str | None = None
    """The name in a URL and on the command line, if it differs from the field's."""
    is_presence_significant: bool = False
    """Whether passing the default value differs from omitting the parameter."""


class DetectParams(Struct, array_like=True, frozen=True):
    """The constructor checks no limit: use `validate_params` for a caller's values."""

    threshold: Annotated[
        float | None, ParameterSpec("The minimum score to report. Default: the model's.", minimum=0, maximum=1)
    ] = None
    offsets: Annotated[
        bool, ParameterSpec("Add `sampling` to each detection: its sampling points, bins and pyramid cells.")
    ] = False
    overlay: Annotated[
        bool,
        ParameterSpec(
            "Add `overlay`, an image in base64, to each result. Default: true if `view` is given, otherwise false.",
            is_presence_significant=True,
        ),
    ] = False
    response_image_format: ImageFormat | None = None
    """If set, the response is the overlay in this format, instead of JSON. It comes from the Accept header."""
    images: int = 1
    """The number of images in the request. The engine sets it."""
    dilation: Annotated[
        bool, ParameterSpec("Add `dilation`, a map of one layer's effective dilation, to each result.")
    ] = False
    detections: Annotated[
        tuple[int, ...] | None,
        ParameterSpec(
            "Trace and draw only the detections with these comma-separated ranks. Rank 0 has the highest score.",
            minimum=0,
            maximum=100_000,
            max_length=32,
        ),
    ] = None
    pixels: Annotated[
        tuple[tuple[float, float], ...],
        ParameterSpec(
            "Trace from this `x,y` of the oriented image, into the result's `pixels`. Repeatable.",
            minimum=0,
            max_length=32,
            query_name="pixel",
        ),
    ] = ()
    depth: Annotated[
        int,
        ParameterSpec("The number of deformable layers to trace through: 9, 81 or 729 points.", minimum=1, maximum=3),
    ] = 2
    group: Annotated[int, ParameterSpec("The index of the offset group to trace.", minimum=0)] = 0
    layer: Annotated[
        str | None,
        ParameterSpec(
            "The name of the layer to trace from and to map. Default: the last, or that of a detection's pyramid level."
        ),
    ] = None
    view: Annotated[
        View, ParameterSpec("What the overlay shows. Default: `overview`.", is_presence_significant=True)
    ] = "overview"
    zoom: Annotated[
        bool, ParameterSpec("Crop the overlay to the traced region, which the result reports as `overlay_box`.")
    ] = False
    legend: Annotated[
        bool, ParameterSpec("Draw a legend on the overlay. If false, a JSON result has it as `overlay_legend`.")
    ] = True
    overlay_format: Annotated[ImageFormat, ParameterSpec("The image format of a result's overlay.")] = "jpeg"
    overlay_size: Annotated[
        int | None,
        ParameterSpec(
            "The overlay's long side, in pixels. Default: the image's, halved until it is within the limit.",
            minimum=64,
            maximum=MAX_OVERLAY_SIDE,
        ),
    ] = None

    @property
    def needs_overlay(self) -> bool:
        return self.overlay or self.response_image_format is not None

    @property
    def highlighted_ranks(self) -> tuple[int, ...]:
        """The ranks of the detections whose sampling points and bins the overlay shows."""
        if not self.needs_overlay or self.view in ("boxes", "photo"):
            return ()
        if self.detections is not None:
            return self.detections
        return () if self.pixels else tuple(range(_DEFAULT_HIGHLIGHT_COUNTS.get(self.view, 0)))

    @property
    def needs_dilation_map(self) -> bool:
        return self.dilation or (self.needs_overlay and self.view == "dilation")

    @property
    def needs_sampling_outputs(self) -> bool:
        """Whether the model's offset and bin outputs are needed."""
        return self.offsets or self.needs_dilation_map or bool(self.pixels or self.highlighted_ranks)


# A type checker cannot derive keyword arguments from `DetectParams`, so a test checks that the two match.
class Choices(TypedDict, total=False):
    """The query parameters of `POST /v1/detect`, as keyword arguments. None selects the default."""

    threshold: float | None
    offsets: bool | None
    overlay: bool | None
    dilation: bool | None
    detections: Sequence[int] | None
    pixels: Sequence[tuple[float, float]] | None
    depth: int | None
    group: int | None
    layer: str | None
    view: View | None
    zoom: bool | None
    legend: bool | None
    overlay_format: ImageFormat | None
    overlay_size: int | None


class Parameter(NamedTuple):
    """A field of `DetectParams` that callers can set."""

    query_name: str
    value_type: Any
    """The field's type, without None."""
    default: Any
    spec: ParameterSpec


def _collect_parameters() -> dict[str, Parameter]:
    parameters = {}
    for field in fields(DetectParams):
        if get_origin(field.type) is Annotated:
            value_type, spec = get_args(field.type)
            if NoneType in get_args(value_type):
                value_type, _ = get_args(value_type)
            parameters[field.name] = Parameter(spec.query_name or field.name, value_type, field.default, spec)
    return parameters


PARAMETERS = _collect_parameters()
"""By field name."""


def convert_choices(choices: Choices) -> dict[str, Any]:
    """Return the values of `choices` that are not None, by query name. Unknown names are kept, for validation."""
    return {
        PARAMETERS[name].query_name if name in PARAMETERS else name: value
        for name, value in choices.items()
        if value is not None
    }
