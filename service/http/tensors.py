"""The bodies of the Open Inference Protocol: JSON, optionally followed by binary tensors."""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from deformserve.models.outputs import BOXES, COUNTS, LABELS, SCORES
from deformserve.service.engine.scheduler import Upload
from deformserve.service.http.bodies import check_image_count, check_json_value_count, decode_base64_uploads
from deformserve.service.schemas.errors import BadRequestError
from deformserve.service.schemas.params import PARAMETERS
from deformserve.service.schemas.results import Result

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MODEL_VERSION = "1"
PARAMETER_HINT = "Send `threshold` in the request's `parameters`, and use /v1/detect for offsets and overlays"

Size = Annotated[int, Meta(ge=0)]
_Ignored = bool | float | str | None
_THRESHOLD_SPEC = PARAMETERS["threshold"].spec


class TensorMetadata(Struct):
    """-1 in a shape is a dynamic dimension."""

    name: str
    datatype: str
    shape: list[int]


IMAGE_INPUT = TensorMetadata("image", "BYTES", [-1])
OUTPUTS = {
    output.name: TensorMetadata(output.name, datatype, shape)
    for output, datatype, shape in (
        (BOXES, "FP32", [-1, -1, 4]),
        (SCORES, "FP32", [-1, -1]),
        (LABELS, "INT64", [-1, -1]),
        (COUNTS, "INT64", [-1]),
    )
}
if TYPE_CHECKING:
    OutputName = str
else:
    OutputName = Literal[*OUTPUTS]

_STRUCT_CODES = {"FP32": "f", "INT64": "q"}
_ELEMENT_LENGTH = struct.Struct("<I")


class BinarySize(Struct, frozen=True):
    """`binary_data_size` is the tensor's length in bytes, in the binary data after the JSON."""

    binary_data_size: Size | None = None


class InferInput(Struct):
    """Each element is one encoded image, either in `data` as base64 or in the binary data."""

    name: str
    datatype: str
    shape: Annotated[list[Size], Meta(max_length=8)]
    data: list[str | list[str]] | None = None
    parameters: BinarySize | None = None


class OutputParameters(Struct):
    """`binary_data` overrides the request's `binary_data_output`.

    Triton's classification and shared memory extensions are rejected. Any other parameter is ignored.
    """

    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str | None = None


class RequestedOutput(Struct):
    name: OutputName
    parameters: OutputParameters | None = None


class InferParameters(Struct, forbid_unknown_fields=True):
    """`threshold` is the minimum score. Triton's scheduling parameters are ignored, and others are rejected."""

    threshold: Annotated[float, Meta(ge=_THRESHOLD_SPEC.minimum, le=_THRESHOLD_SPEC.maximum)] | None = None
    binary_data_output: bool = False
    priority: _Ignored = None
    timeout: _Ignored = None
    sequence_id: _Ignored = None
    sequence_start: _Ignored = None
    sequence_end: _Ignored = None
    triton_enable_empty_final_response: _Ignored = None


class InferRequest(Struct):
    """With no `outputs`, all four are sent."""

    inputs: tuple[InferInput]
    id: Annotated[str, Meta(max_length=1024)] | None = None
    parameters: InferParameters | None = None
    outputs: Annotated[list[RequestedOutput], Meta(max_length=len(OUTPUTS))] | None = None


class InferOutput(TensorMetadata, omit_defaults=True):
    """Row-major. Entries past an image's count are padded with 0, and labels with -1."""

    data: list[float] | None = None
    parameters: BinarySize | None = None


class InferResponse(Struct, omit_defaults=True):
    """`parameters.digest` identifies the bundle that produced the outputs."""

    model_name: str
    model_version: str
    parameters: dict[str, str]
    outputs: list[InferOutput]
    id: str | None = None


class RequestOptions(NamedTuple):
    """The contents of a request, other than its images."""

    id: str | None
    threshold: float | None
    is_binary_by_output: dict[OutputName, bool]
    """Its keys are the requested outputs, in order."""


_decode_request = msgspec.json.Decoder(InferRequest).decode
_decode_result = msgspec.json.Decoder(Result).decode


def _build_tensor_error(message: str) -> BadRequestError:
    return BadRequestError("bad_tensor", message)


def _split_elements(binary_data: memoryview, element_count: int) -> list[Upload]:
    images, end, byte_count = [], 0, len(binary_data)
    for index in range(element_count):
        start = end + _ELEMENT_LENGTH.size
        if start > byte_count or (end := start + _ELEMENT_LENGTH.unpack_from(binary_data, end)[0]) > byte_count:
            raise _build_tensor_error(
                f"the binary data is truncated in element {index}: expected a 4-byte length, then the image"
            )
        images.append(Upload(None, bytes(binary_data[start:end])))
    if end < byte_count:
        raise _build_tensor_error(
            f"the binary data has {byte_count - end} extra bytes after the {element_count} elements of `shape`"
        )
    return images


def _extract_images(tensor: InferInput, binary_data: memoryview, max_images: int) -> list[Upload]:
    if (tensor.name, tensor.datatype) != (IMAGE_INPUT.name, IMAGE_INPUT.datatype):
        raise _build_tensor_error(
            f"expected the input `image` with datatype BYTES, one encoded image per element;"
            f" got `{tensor.name}` with datatype {tensor.datatype}"
        )
    if not (element_count := math.prod(tensor.shape)):
        raise BadRequestError("no_images", f"request contains no images: `shape` is {tensor.shape}")
    check_image_count(element_count, max_images)
    declared_size = (tensor.parameters or BinarySize()).binary_data_size
    if (declared_size is None) == (tensor.data is None):
        raise _build_tensor_error("the input needs either `data` or `binary_data_size`; shared memory is not supported")
    if len(binary_data) != (declared_size or 0):
        raise _build_tensor_error(
            f"{len(binary_data)} bytes follow the JSON, but `binary_data_size` is {declared_size}"
        )
    if tensor.data is None:
        return _split_elements(binary_data, element_count)
    rows = ([row] if isinstance(row, str) else row for row in tensor.data)
    base64_images = list(itertools.islice(itertools.chain.from_iterable(rows), element_count + 1))
    if len(base64_images) != element_count:
        raise _build_tensor_error(f"`data` does not have the {element_count} elements of `shape`")
    return decode_base64_uploads(base64_images, max_images)


def parse_infer_request(body: bytes, json_length: str | None, max_images: int) -> tuple[list[Upload], RequestOptions]:
    """Parse an inference request into its images and options, or raise `RequestError`.

    Args:
        json_length: the value of `JSON_LENGTH_HEADER`. "0" marks Triton's raw request, whose body is one image.
    """
    try:
        json_end = len(body) if json_length is None else int(json_length)
    except ValueError:
        json_end = -1
    if not 0 <= json_end <= len(body):
        raise _build_tensor_error(
            f"{JSON_LENGTH_HEADER} is {json_length!r}; expected an integer from 0 to the body's size, {len(body)}"
        )
    if json_end == 0 and json_length is not None:
        return [Upload(None, body)], RequestOptions(None, None, dict.fromkeys(OUTPUTS, True))
    try:
        check_json_value_count(body, json_end, max_images)
        request = _decode_request(memoryview(body)[:json_end])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if str(error).endswith("at `$.parameters`"):
            raise BadRequestError("bad_parameter", f"{error}. {PARAMETER_HINT}") from error
        raise BadRequestError(
            "bad_json", f"expected an inference request with one BYTES input, `image`: {error}"
        ) from error
    parameters = request.parameters or InferParameters()
    is_binary_by_output = {}
    for output in request.outputs or map(RequestedOutput, OUTPUTS):
        output_parameters = output.parameters or OutputParameters()
        # Ignoring either would put the output in a format or a location that the client does not read.
        if output_parameters.classification or output_parameters.shared_memory_region is not None:
            raise _build_tensor_error(f"output `{output.name}`: classification and shared memory are not supported")
        is_binary = output_parameters.binary_data
        is_binary_by_output[output.name] = parameters.binary_data_output if is_binary is None else is_binary
    images = _extract_images(request.inputs[0], memoryview(body)[json_end:], max_images)
    return images, RequestOptions(request.id, parameters.threshold, is_binary_by_output)


def _build_padded_tensors(results: Sequence[Result]) -> dict[OutputName, tuple[list[int], list[float]]]:
    """Return each output's shape and row-major elements."""
    counts = [len(result.detections) for result in results]
    # At least 1, because some clients treat an empty tensor as a missing one.
    image_count, padded_count = len(results), max(1, *counts)
    boxes: list[float] = []
    scores: list[float] = []
    labels: list[float] = []
    for result in results:
        padding = padded_count - len(result.detections)
        boxes += [coordinate for detection in result.detections for coordinate in detection.box] + [0.0] * 4 * padding
        scores += [detection.score for detection in result.detections] + [0.0] * padding
        labels += [detection.label_id for detection in result.detections] + [-1] * padding
    return {
        BOXES.name: ([image_count, padded_count, 4], boxes),
        SCORES.name: ([image_count, padded_count], scores),
        LABELS.name: ([image_count, padded_count], labels),
        COUNTS.name: ([image_count], [*counts]),
    }


def encode_infer_response(
    options: RequestOptions, model_name: str, digest: str, bodies: Sequence[bytes]
) -> tuple[bytes, list[bytes]]:
    """Return the response's JSON, and the binary tensors that follow it.

    Args:
        bodies: each image's `Result`, as JSON.
    """
    tensors, outputs, binary_tensors = _build_padded_tensors(list(map(_decode_result, bodies))), [], []
    for name, is_binary in options.is_binary_by_output.items():
        shape, elements = tensors[name]
        outputs.append(output := InferOutput(name, OUTPUTS[name].datatype, shape))
        if is_binary:
            binary_tensors.append(struct.pack(f"<{len(elements)}{_STRUCT_CODES[output.datatype]}", *elements))
            output.parameters = BinarySize(len(binary_tensors[-1]))
        else:
            output.data = elements
    response = InferResponse(model_name, MODEL_VERSION, {"digest": digest}, outputs, options.id)
    return msgspec.json.encode(response), binary_tensors
