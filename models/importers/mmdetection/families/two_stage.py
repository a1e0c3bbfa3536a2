"""Faster R-CNN, Mask R-CNN, Cascade R-CNN and HTC, without their masks."""

import logging
from functools import partial
from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from deformserve.models.detector import Detector
from deformserve.models.detectors.two_stage import TwoStageDetector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    Conversion,
    check_strides,
    convert_anchors,
    convert_backbone,
    convert_box_coder,
    convert_neck,
    convert_nms,
)
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveFloat,
    PositiveInt,
    build_unsupported_error,
    require_value,
)
from deformserve.models.importers.mmdetection.weights import load_backbone_and_fpn, load_modules
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.roi_heads.box_heads import FcBoxHead
from deformserve.models.roi_heads.poolers import RoiPooler
from deformserve.models.spec import CascadeHeadSpec, NmsSpec, RoiPoolerSpec, RpnSpec, SemanticBranchSpec, StageSpec

logger = logging.getLogger(__name__)


class RpnHead(schema.AnchorHead, frozen=True):
    type: Literal["RPNHead"]
    num_classes: Literal[1] = 1


class RoiLayer(ConfigSection, frozen=True):
    type: Literal["RoIAlign", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"]
    output_size: PositiveInt
    sampling_ratio: Annotated[int, Meta(ge=0)] = 0
    aligned: bool = True
    gamma: float = 0.1
    deform_fc_channels: PositiveInt = 1024


class RoiExtractor(ConfigSection, frozen=True):
    type: Literal["SingleRoIExtractor"]
    roi_layer: RoiLayer
    out_channels: PositiveInt
    featmap_strides: tuple[PositiveInt, ...]
    finest_scale: PositiveFloat = 56


class BoxHead(ConfigSection, frozen=True):
    type: Literal["Shared2FCBBoxHead"]
    in_channels: PositiveInt = 256
    roi_feat_size: PositiveInt = 7
    fc_out_channels: PositiveInt = 1024
    num_classes: PositiveInt = 80
    reg_class_agnostic: bool = False
    bbox_coder: schema.BoxCoder = schema.BoxCoder(target_stds=(0.1, 0.1, 0.2, 0.2))
    loss_cls: schema.ClassificationLoss = schema.ClassificationLoss("CrossEntropyLoss")


class SemanticHead(ConfigSection, frozen=True):
    type: Literal["FusedSemanticHead"]
    num_ins: PositiveInt
    fusion_level: Annotated[int, Meta(ge=0)]
    num_convs: PositiveInt = 4
    in_channels: PositiveInt = 256
    conv_out_channels: PositiveInt = 256
    num_classes: PositiveInt = 183
    norm_cfg: None = None


class RoiHead(schema.Head, frozen=True):
    type: Literal["StandardRoIHead", "CascadeRoIHead", "HybridTaskCascadeRoIHead"]
    bbox_roi_extractor: RoiExtractor
    bbox_head: BoxHead | tuple[BoxHead, ...]
    num_stages: PositiveInt = 1
    semantic_head: SemanticHead | None = None
    semantic_roi_extractor: RoiExtractor | None = None
    semantic_fusion: tuple[Literal["bbox", "mask"], ...] = ("bbox", "mask")


class RpnTestConfig(ConfigSection, frozen=True):
    nms_pre: PositiveInt
    max_per_img: PositiveInt
    nms: schema.Nms | None = None
    nms_thr: float | None = None
    min_bbox_size: float = 0


class TwoStageTestConfig(ConfigSection, frozen=True):
    rpn: RpnTestConfig
    rcnn: schema.NmsTestConfig


class TwoStageModel(schema.Model, frozen=True):
    type: Literal["FasterRCNN", "MaskRCNN", "CascadeRCNN", "HybridTaskCascade"]
    backbone: schema.ResNet
    rpn_head: RpnHead
    roi_head: RoiHead
    test_cfg: TwoStageTestConfig
    neck: schema.Fpn | None = None


def _convert_rpn_head(model: TwoStageModel, strides: tuple[int, ...]) -> RpnSpec:
    """Return the spec of the RPN, which reads feature maps of `strides`."""
    head, test_cfg, key_path = model.rpn_head, model.test_cfg.rpn, "model.rpn_head"
    if (iou_threshold := test_cfg.nms.iou_threshold if test_cfg.nms else test_cfg.nms_thr) is None:
        raise CheckpointError("test_cfg.rpn has no `nms`")
    nms = NmsSpec(test_cfg.max_per_img, iou_threshold, min_box_size=test_cfg.min_bbox_size)
    anchors = convert_anchors(head, strides, key_path)
    return RpnSpec(head.feat_channels, anchors, test_cfg.nms_pre, nms, convert_box_coder(head.bbox_coder, key_path))


def _convert_extractor(extractor: RoiExtractor) -> RoiPoolerSpec:
    layer = extractor.roi_layer
    return RoiPoolerSpec(
        layer.output_size,
        layer.sampling_ratio,
        "aligned" if layer.aligned else "unaligned",
        deformable=layer.type != "RoIAlign",
        modulated=layer.type == "ModulatedDeformRoIPoolPack",
        hidden=(layer.deform_fc_channels,) * 2,
        gamma=layer.gamma,
        num_levels=len(extractor.featmap_strides),
        finest_scale=extractor.finest_scale,
    )


def _convert_semantic_branch(roi_head: RoiHead, strides: tuple[int, ...]) -> SemanticBranchSpec | None:
    head, extractor, key_path = roi_head.semantic_head, roi_head.semantic_roi_extractor, "model.roi_head.semantic"
    if head is None or extractor is None or "bbox" not in roi_head.semantic_fusion:
        return None
    require_value(f"{key_path}_head.num_ins", head.num_ins, len(strides))
    require_value(f"{key_path}_roi_extractor.roi_layer.type", extractor.roi_layer.type, "RoIAlign")
    fused_stride = strides[head.fusion_level : head.fusion_level + 1]
    check_strides(f"{key_path}_roi_extractor.featmap_strides", extractor.featmap_strides or (0,), fused_stride)
    if (size := extractor.roi_layer.output_size) % (box_size := roi_head.bbox_roi_extractor.roi_layer.output_size):
        raise build_unsupported_error(
            f"{key_path}_roi_extractor.roi_layer.output_size", size, f"it must be a multiple of {box_size}"
        )
    return SemanticBranchSpec(head.num_convs, head.fusion_level, _convert_extractor(extractor))


def _convert_roi_head(model: TwoStageModel, strides: tuple[int, ...]) -> tuple[CascadeHeadSpec, int]:
    """Return the spec of the RoI head, which reads feature maps of `strides`, and its number of classes."""
    roi_head, test_cfg, key_path = model.roi_head, model.test_cfg.rcnn, "model.roi_head.bbox_head"
    extractor = roi_head.bbox_roi_extractor
    heads = roi_head.bbox_head if isinstance(roi_head.bbox_head, tuple) else (roi_head.bbox_head,) * roi_head.num_stages
    if len(heads) != roi_head.num_stages:
        raise build_unsupported_error(
            "model.roi_head.num_stages", roi_head.num_stages, f"bbox_head has {len(heads)} entries"
        )
    if any(head.loss_cls.is_sigmoid for head in heads):
        raise build_unsupported_error(f"{key_path}.loss_cls.use_sigmoid", True)
    if not (roi_strides := extractor.featmap_strides) or roi_strides != strides[: len(roi_strides)]:
        raise build_unsupported_error(
            "model.roi_head.bbox_roi_extractor.featmap_strides", roi_strides, f"the feature maps have strides {strides}"
        )
    stages = tuple(
        StageSpec((head.fc_out_channels,) * 2, convert_box_coder(head.bbox_coder, key_path), head.reg_class_agnostic)
        for head in heads
    )
    nms, semantic = convert_nms(test_cfg, is_version_3=False), _convert_semantic_branch(roi_head, strides)
    return CascadeHeadSpec(_convert_extractor(extractor), stages, nms, semantic), heads[0].num_classes


def _transpose_flattened_axis(tensor: Tensor, axis: int, outer_size: int) -> Tensor:
    """Reorder `axis` from a flattened [outer_size, inner size] to a flattened [inner size, outer_size]."""
    return torch.unflatten(tensor, axis, (outer_size, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _convert_mlp_to_channels_last(mlp: nn.Module, pooler: RoiPooler) -> None:
    """Reorder the inputs of `mlp` from MMDetection's [C, rows, columns] to [rows, columns, C]."""
    weight = mlp.get_parameter("0.weight")
    weight.copy_(_transpose_flattened_axis(weight, 1, pooler.out_features // pooler.bins**2).clone())


def _load_box_head_weights(head: FcBoxHead, weights: WeightLoader, head_prefix: str, extractor_prefix: str) -> None:
    pooler = head.pooler
    assert isinstance(pooler, RoiPooler)
    for index, layer in enumerate(list(head.hidden)[::2]):
        weights.load_module(layer, f"{head_prefix}.shared_fcs.{index}")
    _convert_mlp_to_channels_last(head.hidden, pooler)
    weights.load_module(head.cls_score, f"{head_prefix}.fc_cls")
    weights.load_module(head.bbox_pred, f"{head_prefix}.fc_reg")
    for level_mlps, name in ((pooler.offsets, "offset_fc"), (pooler.modulations, "mask_fc")):
        for level, mlp in enumerate(level_mlps):
            weights.load_module(mlp, f"{extractor_prefix}.roi_layers.{level}.{name}")
            _convert_mlp_to_channels_last(mlp, pooler)
    # MMDetection predicts a plane of x offsets and then a plane of y offsets, and `pooler` expects (dx, dy) pairs.
    for mlp in pooler.offsets:
        for parameter in list(mlp.children())[-1].parameters():
            parameter.copy_(_transpose_flattened_axis(parameter, 0, 2).clone())


def _load_weights(model: TwoStageModel, detector: Detector, weights: WeightLoader) -> None:
    assert isinstance(detector, TwoStageDetector)
    load_backbone_and_fpn(detector, weights, model.backbone)
    renames = {"^conv": "rpn_conv", "^cls_score": "rpn_cls", "^bbox_pred": "rpn_reg"}
    load_modules(detector.proposal_generator, weights, "rpn_head", renames)
    for index, head in enumerate(module for module in detector.modules() if isinstance(module, FcBoxHead)):
        suffix = "" if model.roi_head.type == "StandardRoIHead" else f".{index}"
        _load_box_head_weights(head, weights, f"roi_head.bbox_head{suffix}", f"roi_head.bbox_roi_extractor{suffix}")
    if detector.roi_head.semantic_branch is not None:
        load_modules(detector.roi_head.semantic_branch, weights, "roi_head.semantic_head")
        weights.discard_keys("roi_head.semantic_head.conv_logits.")
    elif model.roi_head.semantic_head is not None:
        weights.discard_keys("roi_head.semantic_head.")
    if weights.discard_keys("roi_head.mask_head.", "roi_head.mask_roi_extractor."):
        logger.warning("The checkpoint's mask head is dropped: the model returns boxes, and no masks")


def convert_model(model: TwoStageModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    neck, strides = convert_neck(model.backbone, model.neck)
    rpn, (roi_head, class_count) = _convert_rpn_head(model, strides), _convert_roi_head(model, strides)
    return Conversion(convert_backbone(model.backbone), neck, rpn, class_count, partial(_load_weights, model), roi_head)
