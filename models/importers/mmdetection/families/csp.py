"""YOLOX and RTMDet."""

from functools import partial
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from msgspec.structs import replace
from torch import nn

from deformserve.models.detector import Detector
from deformserve.models.detectors.csp import CspDetector
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    Conversion,
    check_strides,
    convert_nms,
    find_first_stage,
)
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveInt,
    build_unsupported_error,
    require_value,
)
from deformserve.models.importers.mmdetection.weights import load_modules
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.spec import CspBackboneSpec, CspBlockSpec, PafpnSpec, RtmDetSpec, YoloxSpec

YOLOX_MAX_DETECTIONS = 1000
"""MMDetection's YOLOX has no limit, but a model's outputs have a fixed shape."""
_STAGE_WIDTHS = {"P5": (128, 256, 512, 1024), "P6": (128, 256, 512, 768, 1024)}
Scale = Annotated[float, Meta(gt=0, le=16)]


class Silu(ConfigSection, frozen=True):
    type: Literal["SiLU", "Swish"] = "SiLU"


class CspPart(ConfigSection, frozen=True, kw_only=True):
    use_depthwise: bool = False
    norm_cfg: schema.BatchNorm = schema.BatchNorm(eps=1e-3)
    act_cfg: Silu = Silu()


class CspBackbone(CspPart, frozen=True):
    type: Literal["CSPDarknet", "CSPNeXt"]
    arch: Literal["P5", "P6"] = "P5"
    deepen_factor: Scale = 1.0
    widen_factor: Scale = 1.0
    out_indices: tuple[int, ...] = (2, 3, 4)
    spp_kernel_sizes: tuple[PositiveInt, ...] = (5, 9, 13)
    spp_kernal_sizes: tuple[PositiveInt, ...] = (5, 9, 13)
    """CSPDarknet's spelling."""
    expand_ratio: Scale = 0.5
    channel_attention: bool = True


class Upsample(ConfigSection, frozen=True):
    scale_factor: Literal[2] = 2
    mode: Literal["nearest"] = "nearest"


class Pafpn(CspPart, frozen=True):
    type: Literal["YOLOXPAFPN", "CSPNeXtPAFPN"]
    in_channels: tuple[PositiveInt, ...]
    out_channels: PositiveInt
    num_csp_blocks: Annotated[int, Meta(ge=1, le=100)] = 3
    expand_ratio: Scale = 0.5
    upsample_cfg: Upsample = Upsample()


class CspHead(CspPart, frozen=True, kw_only=True):
    num_classes: PositiveInt
    in_channels: PositiveInt
    feat_channels: PositiveInt = 256
    test_cfg: Any = None


class YoloxHead(CspHead, frozen=True):
    type: Literal["YOLOXHead"]
    stacked_convs: PositiveInt = 2
    strides: tuple[PositiveInt, ...] = (8, 16, 32)
    dcn_on_last_conv: bool = False


class PointGenerator(ConfigSection, frozen=True):
    type: Literal["MlvlPointGenerator"]
    strides: tuple[PositiveInt, ...]
    offset: float = 0.5


class RtmDetHead(CspHead, frozen=True):
    type: Literal["RTMDetSepBNHead"]
    anchor_generator: PointGenerator
    bbox_coder: schema.BoxCoder
    loss_cls: schema.ClassificationLoss
    stacked_convs: PositiveInt = 4
    pred_kernel_size: Literal[1, 3, 5] = 1
    exp_on_reg: bool = False
    with_objectness: bool = True


class YoloxTestConfig(schema.NmsTestConfig, frozen=True, kw_only=True):
    """MMDetection's YOLOX ignores the options that are declared here."""

    max_per_img: Any = None
    nms_pre: Any = None
    min_bbox_size: Any = None


class CspModel(schema.Model, frozen=True, kw_only=True):
    backbone: CspBackbone
    neck: Pafpn


class YoloxModel(CspModel, frozen=True):
    type: Literal["YOLOX"]
    bbox_head: YoloxHead
    test_cfg: YoloxTestConfig


class RtmDetModel(CspModel, frozen=True):
    type: Literal["RTMDet"]
    bbox_head: RtmDetHead
    test_cfg: schema.DenseTestConfig
    use_syncbn: bool = True


def _convert_backbone(backbone: CspBackbone) -> CspBackboneSpec:
    is_darknet, widths = backbone.type == "CSPDarknet", _STAGE_WIDTHS[backbone.arch]
    kernels = backbone.spp_kernal_sizes if is_darknet else backbone.spp_kernel_sizes
    if not kernels or list(kernels) != sorted(kernel | 1 for kernel in kernels):
        raise build_unsupported_error("model.backbone.spp_kernel_sizes", kernels, "they must be odd and ascending")
    block = CspBlockSpec("darknet", backbone.use_depthwise)
    if not is_darknet:
        block = CspBlockSpec("cspnext", backbone.use_depthwise, backbone.expand_ratio, backbone.channel_attention)
    depths = [3, 9, 9, 3, 3] if is_darknet else [3, 6, 6, 3, 3]
    return CspBackboneSpec(
        block,
        int(64 * backbone.widen_factor),
        tuple(int(width * backbone.widen_factor) for width in widths),
        tuple(max(round(depth * backbone.deepen_factor), 1) for depth in depths[: len(widths)]),
        kernels,
    )


def _convert_head(model: YoloxModel | RtmDetModel, strides: tuple[int, ...]) -> YoloxSpec | RtmDetSpec:
    towers = model.bbox_head.feat_channels, model.bbox_head.stacked_convs, model.bbox_head.use_depthwise
    nms = convert_nms(model.test_cfg, is_version_3=True)
    if isinstance(model, YoloxModel):
        check_strides("model.bbox_head.strides", model.bbox_head.strides, strides)
        require_value("model.bbox_head.dcn_on_last_conv", model.bbox_head.dcn_on_last_conv, False)
        return YoloxSpec(*towers, replace(nms, max_detections=YOLOX_MAX_DETECTIONS))
    head = model.bbox_head
    check_strides("model.bbox_head.anchor_generator.strides", head.anchor_generator.strides, strides)
    require_value("model.bbox_head.bbox_coder.type", head.bbox_coder.type, "DistancePointBBoxCoder")
    require_value("model.bbox_head.loss_cls.use_sigmoid", head.loss_cls.is_sigmoid, True)
    return RtmDetSpec(
        *towers,
        nms=nms,
        pre_nms_topk=model.test_cfg.nms_pre,
        predictor_kernel=head.pred_kernel_size,
        exponential_distances=head.exp_on_reg,
        has_objectness=head.with_objectness,
        center_offset=head.anchor_generator.offset,
    )


_HEAD_LAYER_NAMES = {
    "class_tower": ("multi_level_cls_convs", "cls_convs"),
    "box_tower": ("multi_level_reg_convs", "reg_convs"),
    "cls_score": ("multi_level_conv_cls", "rtm_cls"),
    "bbox_pred": ("multi_level_conv_reg", "rtm_reg"),
    "objectness": ("multi_level_conv_obj", "rtm_obj"),
}
"""YOLOX's name and RTMDet's."""


def _load_focus_weights(stem: nn.Conv2d, weights: WeightLoader, epsilon: float) -> None:
    """Load the 6 x 6 `stem` from a 3 x 3 convolution over the four phases of the image, in column-major order."""
    conv = nn.Conv2d(12, stem.out_channels, 3)
    weights.load_conv(conv, "backbone.stem.conv.conv", "backbone.stem.conv.bn", epsilon)
    # [outputs, x phase, y phase, color, row, column] to [outputs, color, row, y phase, column, x phase].
    stem.weight.copy_(torch.unflatten(conv.weight, 1, (2, 2, 3)).permute(0, 3, 4, 2, 5, 1).reshape(stem.weight.shape))
    stem.get_parameter("bias").copy_(conv.get_parameter("bias"))


def _load_weights(model: YoloxModel | RtmDetModel, detector: Detector, weights: WeightLoader) -> None:
    assert isinstance(detector, CspDetector)
    backbone, epsilon = detector.backbone, model.backbone.norm_cfg.eps
    if model.backbone.type == "CSPDarknet":
        _load_focus_weights(backbone.stem, weights, epsilon)
    else:
        stem = nn.ModuleList([backbone.stem, *backbone.get_submodule("stem_convs").children()])
        load_modules(stem, weights, "backbone.stem", epsilon=epsilon)
    for number, stage in enumerate(backbone.stages, 1):
        load_modules(stage, weights, f"backbone.stage{number}", {"attention$": "attention.fc"}, epsilon)
    load_modules(detector.neck, weights, "neck", epsilon=model.neck.norm_cfg.eps)
    renames = {
        rf"^predictors\.(\d+)\.{name}": rf"{names[isinstance(model, RtmDetModel)]}.\1"
        for name, names in _HEAD_LAYER_NAMES.items()
    }
    load_modules(detector.dense_head, weights, "bbox_head", renames, model.bbox_head.norm_cfg.eps)


def convert_model(model: YoloxModel | RtmDetModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    backbone, neck = _convert_backbone(model.backbone), model.neck
    # MMDetection counts the stem as stage 0.
    first_stage = find_first_stage(model.backbone.out_indices, len(backbone.widths)) - 1
    require_value("model.neck.in_channels", neck.in_channels, backbone.widths[max(0, first_stage) :])
    strides = tuple(4 << stage for stage in range(max(0, first_stage), len(backbone.widths)))
    block = CspBlockSpec("darknet" if neck.type == "YOLOXPAFPN" else "cspnext", neck.use_depthwise, neck.expand_ratio)
    neck_spec, head = (
        PafpnSpec(block, neck.out_channels, first_stage, neck.num_csp_blocks),
        _convert_head(model, strides),
    )
    class_count, load_weights = model.bbox_head.num_classes, partial(_load_weights, model)
    return Conversion(backbone, neck_spec, head, class_count, load_weights, size_multiple=strides[-1])
