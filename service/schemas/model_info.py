"""The response of `GET /v1/models`, and the check of request parameters against a model's capabilities."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, get_args

from msgspec import Struct

from deformserve.export.runtime.backends import BackendName, Precision
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.outputs import BOX_POINTS, OutputSchema
from deformserve.models.spec import RefinementHeadSpec
from deformserve.service.schemas.errors import build_parameter_error
from deformserve.service.schemas.params import DetectParams, View

if TYPE_CHECKING:
    from deformserve.export.bundle import Manifest


class LayerInfo(Struct):
    """A deformable layer.

    `stride` is the stride of its input, `groups` is its number of offset groups, and `receptive_field` is for zero
    offsets.
    """

    name: str
    stride: int
    receptive_field: int
    groups: int
    modulated: bool


class WorkerInfo(Struct):
    device: str
    runtime: BackendName
    precision: Precision


class Model(Struct):
    """`labels` are indexed by label id, `layers` are in execution order, and `views` are the supported overlays.

    `refines_only` is true if regular layers predict the boxes and labels, and offsets only refine boxes and scores.
    `roi_scale` is the size of the pooled region, as a multiple of the proposal's. `attention_layers` are the decoder
    layers with deformable attention, and `spp_kernels` the window sides of an SPP block.
    """

    name: str
    digest: str
    labels: list[str]
    threshold: float
    size: int
    layers: list[LayerInfo]
    views: list[View]
    workers: list[WorkerInfo]
    refines_only: bool = False
    roi_scale: float = 1.0
    attention_layers: list[str] = []
    spp_kernels: list[int] = []


class ModelList(Struct):
    models: list[Model]


def _list_views(schema: OutputSchema) -> list[View]:
    has_layers, has_grid = bool(schema.layers), schema.bins == "grid"
    is_supported = {
        "sampling": has_layers and has_grid,
        "points": has_layers or schema.attention is not None or BOX_POINTS in schema.outputs,
        "bins": has_grid,
        "pyramid": bool(schema.bins and schema.pyramid) or schema.spp is not None,
        "dilation": has_layers,
    }
    return [view for view in get_args(View) if is_supported.get(view, True)]


def _list_attention_layers(schema: OutputSchema) -> list[str]:
    return list(schema.attention.layer_names) if schema.attention else []


def describe_model(manifest: "Manifest", targets: Iterable[ExecutionTarget]) -> Model:
    """Return the description of the model in `manifest`, with one worker for each of `targets`."""
    spec, schema = manifest.spec, manifest.output_schema
    layers = [
        LayerInfo(layer.name, layer.input_field.stride, layer.output_field.size, layer.groups, layer.modulated)
        for layer in manifest.layers
    ]
    workers = [WorkerInfo(target.device, target.runtime, target.precision) for target in targets]
    refinement_head = spec.roi_head if isinstance(spec.roi_head, RefinementHeadSpec) else None
    return Model(
        spec.name, manifest.digest, list(spec.labels), spec.threshold, spec.input.long_side, layers,
        _list_views(schema), workers,
        refines_only=refinement_head is not None, roi_scale=refinement_head.context if refinement_head else 1.0,
        attention_layers=_list_attention_layers(schema), spp_kernels=list(schema.spp.kernels) if schema.spp else [],
    )  # fmt: skip


def check_params(params: DetectParams, schema: OutputSchema) -> None:
    """Raise `BadRequestError` if `params` needs a view, layer or offset group that `schema` lacks."""
    layers = schema.layers
    if params.view != "overview" and params.view not in (views := _list_views(schema)):
        raise build_parameter_error(
            "view", f"this model does not support {params.view!r}; its views are {', '.join(views)}"
        )
    if not layers and (params.pixels or params.dilation):
        raise build_parameter_error(
            "pixel" if params.pixels else "dilation", "this model has no deformable convolution"
        )
    names = [layer.name for layer in layers] + _list_attention_layers(schema)
    if params.layer is not None and params.layer not in names:
        raise build_parameter_error(
            "layer", f"{params.layer!r} is unknown; this model's deformable layers are {', '.join(names) or 'none'}"
        )
    if params.group and params.group >= (group_count := max((layer.groups for layer in layers), default=1)):
        raise build_parameter_error(
            "group", f"{params.group} is out of range; this model's last offset group is {group_count - 1}"
        )
