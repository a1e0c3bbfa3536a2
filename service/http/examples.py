"""The examples in the OpenAPI document. They are instances of the schema types, so they match the schemas."""

from deformserve.models.outputs import BOXES, COUNTS, LABELS, SCORES
from deformserve.service.http.bodies import JsonBody
from deformserve.service.http.tensors import InferInput, InferOutput, InferParameters, InferRequest, InferResponse
from deformserve.service.schemas.model_info import LayerInfo, Model, ModelList, WorkerInfo
from deformserve.service.schemas.results import Detection, DetectResponse, Result

# A PNG of one gray pixel, so that the example requests are valid.
_BASE64_IMAGE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
_DIGEST = "8ed29a" + "0" * 58
_DETECTION = Detection("person", 1, 0.9751, (21.17, 13.11, 364.35, 381.68))

QUERY_EXAMPLES = {
    "threshold": 0.5,
    "detections": [0, 2],
    "pixel": ["120,80"],
    "layer": "neck.blocks.2",
    "overlay_size": 1600,
}
BODY_EXAMPLES: dict[type, object] = {
    type(example): example
    for example in (
        JsonBody([_BASE64_IMAGE]),
        DetectResponse("default", _DIGEST, [Result("image.jpg", 512, 384, [_DETECTION])]),
        ModelList([
            Model(
                "default", _DIGEST, ["N/A", "person"], 0.7, 640, [LayerInfo("neck.blocks.2", 8, 131, 1, True)],
                ["overview", "boxes", "points"], [WorkerInfo("cpu", "onnx", "int8")], refines_only=True, roi_scale=1.5,
            )
        ]),
        InferRequest((InferInput("image", "BYTES", [1], [_BASE64_IMAGE]),), "42", InferParameters(0.5)),
        InferResponse("default", "1", {"digest": _DIGEST}, [
            InferOutput(BOXES.name, "FP32", [1, 1, 4], [*_DETECTION.box]),
            InferOutput(SCORES.name, "FP32", [1, 1], [_DETECTION.score]),
            InferOutput(LABELS.name, "INT64", [1, 1], [_DETECTION.label_id]),
            InferOutput(COUNTS.name, "INT64", [1], [1]),
        ], "42"),
    )
}  # fmt: skip
