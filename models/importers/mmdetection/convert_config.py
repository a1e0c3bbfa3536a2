"""Converts the sections that several families share to specs."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from deformserve.models.detector import Detector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.sections import build_unsupported_error, require_value
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.spec import (
    RESNET_DEPTHS,
    AnchorSpec,
    BackboneSpec,
    BoxCoderSpec,
    CascadeHeadSpec,
    FpnSpec,
    NeckSpec,
    NmsSpec,
    ProposalGeneratorSpec,
    ResNetSpec,
    SoftNmsSpec,
)


class Conversion(NamedTuple):
    """What a family derives from a config's `model`."""

    backbone: BackboneSpec
    neck: NeckSpec | None
    proposal_generator: ProposalGeneratorSpec
    class_count: int
    load_weights: Callable[[Detector, WeightLoader], None]
    roi_head: CascadeHeadSpec | None = None
    size_multiple: int | None = 32
    """What the padded width and height must be multiples of. None means that an image must have no padding."""


def get_norm_groups(norm: schema.BatchNorm | schema.GroupNorm | None) -> int | None:
    """Return the number of groups if `norm` is a group norm, and otherwise None."""
    return norm.num_groups if isinstance(norm, schema.GroupNorm) else None


def _convert_plugins(backbone: schema.ResNet) -> list[int]:
    """Return `ResNetSpec.context_widths`."""
    widths = [0] * 4
    for plugin in backbone.plugins or ():
        for stage in (stage for stage in range(4) if plugin.stages[stage]):
            if widths[stage] or backbone.depth < 50:
                raise CheckpointError("model.backbone.plugins: a stage supports one ContextBlock, from depth 50")
            widths[stage] = int((4 * backbone.base_channels << stage) * plugin.cfg.ratio)
    return widths


def convert_backbone(backbone: schema.ResNet) -> ResNetSpec:
    """Return the spec of a ResNet or ResNeXt, with the deformable layers that MMDetection builds for it."""
    depths, dcn = RESNET_DEPTHS[backbone.depth], backbone.dcn
    if backbone.depth < 50 and (backbone.type != "ResNet" or (dcn and any(backbone.stage_with_dcn))):
        raise build_unsupported_error(
            "model.backbone.depth", backbone.depth, "MMDetection supports this depth only for a ResNet with no dcn"
        )
    spec = ResNetSpec(
        backbone.base_channels,
        depths,
        bottleneck=backbone.depth >= 50,
        stem_width=backbone.stem_channels,
        groups=backbone.groups,
        group_width=backbone.base_width,
        strides=backbone.strides,
        dilations=backbone.dilations,
        stride_first=backbone.style == "caffe",
        dilate_both=False,
        norm_groups=get_norm_groups(backbone.norm_cfg),
    )
    spec = replace(spec, context_widths=tuple(_convert_plugins(backbone)))
    if dcn is None or not any(backbone.stage_with_dcn):
        return spec
    deformable_counts = [depth * has_dcn for depth, has_dcn in zip(depths, backbone.stage_with_dcn, strict=True)]
    # MMDetection's first deformable block pops `fallback_on_stride` from the config, so only that block is plain.
    # A ResNeXt block then rebuilds its convolution, so none is.
    if dcn.fallback_on_stride and backbone.type == "ResNet":
        deformable_counts[backbone.stage_with_dcn.index(True)] -= 1
    return replace(
        spec, deformable=tuple(deformable_counts), offset_groups=dcn.deform_groups, modulated=dcn.type == "DCNv2"
    )


def find_first_stage(out_indices: tuple[int, ...], last_index: int = 3) -> int:
    """Return the first of a backbone's `out_indices`, which must be consecutive and end at `last_index`."""
    if not out_indices or out_indices != tuple(range(last_index + 1))[-len(out_indices) :]:
        raise build_unsupported_error(
            "model.backbone.out_indices", out_indices, f"they must be consecutive and end at {last_index}"
        )
    return out_indices[0]


def convert_neck(backbone: schema.ResNet, fpn: schema.Fpn | None) -> tuple[FpnSpec | None, tuple[int, ...]]:
    """Return the FPN's spec, or None if there is no neck, and the stride of each feature map in pixels."""
    first_output, strides = find_first_stage(backbone.out_indices), backbone.strides
    if fpn is None:
        require_value("model.backbone.out_indices", backbone.out_indices, (3,))
        return None, (4 * strides[0] * strides[1] * strides[2] * strides[3],)
    if strides != (1, 2, 2, 2):
        raise build_unsupported_error("model.backbone.strides", strides, "an FPN requires (1, 2, 2, 2)")
    if not 0 < 4 - (first_stage := first_output + fpn.start_level) <= fpn.num_outs:
        raise build_unsupported_error("model.neck.num_outs", fpn.num_outs, f"start_level is {fpn.start_level}")
    if fpn.norm_cfg is not None:
        require_value("model.neck.no_norm_on_lateral", fpn.no_norm_on_lateral, False)
    spec = FpnSpec(fpn.out_channels, first_stage, fpn.num_outs, norm_groups=get_norm_groups(fpn.norm_cfg))
    if extra_convs := fpn.add_extra_convs:
        source = ("on_input" if fpn.extra_convs_on_inputs else "on_output") if extra_convs is True else extra_convs
        spec = replace(spec, extra=source, relu_between_extras=fpn.relu_before_extra_convs)
    return spec, tuple(4 << first_stage + level for level in range(fpn.num_outs))


def convert_box_coder(box_coder: schema.BoxCoder, key_path: str) -> BoxCoderSpec:
    """Return the spec of the `bbox_coder` of the head at `key_path`."""
    require_value(f"{key_path}.bbox_coder.type", box_coder.type, "DeltaXYWHBBoxCoder")
    return BoxCoderSpec(box_coder.target_stds, box_coder.target_means)


def check_strides(key_path: str, actual: tuple[int, ...], feature_strides: tuple[int, ...]) -> None:
    """Raise `CheckpointError` unless the strides at `key_path` are those of the feature maps."""
    if actual != feature_strides:
        raise build_unsupported_error(key_path, actual, f"the feature maps have strides {feature_strides}")


def convert_anchors(head: schema.AnchorHead, strides: tuple[int, ...], key_path: str) -> AnchorSpec:
    """Return the anchors of the head at `key_path`, which reads feature maps of `strides`."""
    generator = head.anchor_generator
    require_value(f"{key_path}.loss_cls.use_sigmoid", head.loss_cls.is_sigmoid, True)
    check_strides(f"{key_path}.anchor_generator.strides", generator.strides, strides)
    scales, scale_count = generator.scales, generator.scales_per_octave
    if scales is None and generator.octave_base_scale is not None:
        scales = tuple(generator.octave_base_scale * 2 ** (index / scale_count) for index in range(scale_count))
    if not scales or not generator.ratios:
        raise CheckpointError(f"{key_path}.anchor_generator has no scales or no ratios")
    return AnchorSpec(scales, generator.ratios, generator.center_offset)


def convert_nms(test_cfg: schema.NmsTestConfig, is_version_3: bool) -> NmsSpec:
    """Return the final NMS. Only 3.x applies a dense head's `min_bbox_size`."""
    nms, filters_empty_boxes = (
        test_cfg.nms,
        isinstance(test_cfg, schema.DenseTestConfig) and test_cfg.min_bbox_size == 0,
    )
    soft = SoftNmsSpec(nms.method, nms.sigma, nms.min_score) if isinstance(nms, schema.SoftNms) else None
    min_box_size = 0 if filters_empty_boxes and is_version_3 else None
    return NmsSpec(test_cfg.max_per_img, nms.iou_threshold, test_cfg.score_thr, min_box_size, soft)
