"""Builds the neck of an anchor-based detector."""

from typing import NamedTuple

from deformserve.models.backbones.backbone import Backbone
from deformserve.models.necks.fpn import Fpn
from deformserve.models.necks.single_scale import LastStageNeck, ReductionNeck
from deformserve.models.spec import FpnSpec, NeckSpec, ReductionSpec


class FeatureInfo(NamedTuple):
    """Describes a list of feature maps, finest first."""

    channels: int
    strides: list[int]


def build_neck(
    spec: NeckSpec | None, backbone: Backbone
) -> tuple[Fpn | ReductionNeck | LastStageNeck, FeatureInfo, FeatureInfo]:
    """Return the neck, and the features that it gives to the dense head and to the RoI head."""
    channels, strides = backbone.channels, [field.stride for field in backbone.receptive_fields]
    match spec:
        case FpnSpec():
            pyramid = FeatureInfo(spec.width, [strides[spec.first_stage] << level for level in range(spec.levels)])
            return Fpn(spec, channels), pyramid, pyramid
        case ReductionSpec():
            reduced = FeatureInfo(spec.width, strides[3:])
            return ReductionNeck(spec, channels), FeatureInfo(channels[2], strides[2:3]), reduced
        case None:
            return LastStageNeck(), FeatureInfo(channels[3], strides[3:]), FeatureInfo(channels[3], strides[3:])
    raise ValueError(f"unsupported combination: neck={type(spec).__name__} with an RPN or a pyramid head")


def find_trace_starts(spec: NeckSpec | None, backbone: Backbone) -> list[int]:
    """Return `OutputSchema.trace_starts`. It is empty unless there are both an FPN and deformable layers."""
    layers = backbone.list_deformable_layers()
    if not (isinstance(spec, FpnSpec) and layers):
        return []
    last_indices = {
        stage: layers.index(stage_layers[-1])
        for stage, stage_layers in enumerate(backbone.deformable_layers_by_stage)
        if stage_layers
    }
    # A level that is finer than every deformable stage depends on the first of them, through the top-down path.
    return [
        last_indices[max((earlier for earlier in last_indices if earlier <= stage), default=min(last_indices))]
        for stage in range(spec.first_stage, spec.first_stage + spec.levels)
    ]
