"""ATSS, GFL, FCOS, VFNet, RepPoints, TOOD and FoveaBox, on an FPN with or without DyHead."""

from functools import partial
from typing import Literal

import torch
from msgspec.structs import replace

from deformserve.models.dense_heads.dense import DenseHead
from deformserve.models.detector import Detector
from deformserve.models.detectors.single_stage import SingleStageDetector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    Conversion,
    convert_backbone,
    convert_neck,
    convert_nms,
)
from deformserve.models.importers.mmdetection.families import pyramid_heads
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveInt,
)
from deformserve.models.importers.mmdetection.weights import load_backbone_and_fpn, load_modules
from deformserve.models.importers.weights import WeightLoader


class DyHead(ConfigSection, frozen=True):
    type: Literal["DyHead"]
    in_channels: PositiveInt
    out_channels: PositiveInt
    num_blocks: PositiveInt = 6


class SingleStageModel(schema.Model, frozen=True):
    type: Literal["ATSS", "GFL", "FCOS", "VFNet", "RepPointsDetector", "TOOD", "FOVEA"]
    backbone: schema.ResNet
    bbox_head: pyramid_heads.PyramidHead
    test_cfg: schema.DenseTestConfig
    neck: schema.Fpn | tuple[schema.Fpn] | tuple[schema.Fpn, DyHead] | None = None


_DYHEAD_RENAMES = {
    r"\.offset$": ".spatial_conv_offset",
    "from_finer": "spatial_conv_low",
    "from_same": "spatial_conv_mid",
    "from_coarser": "spatial_conv_high",
    "scale_attention": "scale_attn_module.1",
    r"task_attention\.0": "task_attn_module.conv1.conv",
    r"task_attention\.2": "task_attn_module.conv2.conv",
}
# The buffers that have one value for each level.
_SCALE_NAMES = {"level_scales": "scales", "refinement_scales": "scales_refine"}


def _load_dense_head_weights(head: DenseHead, weights: WeightLoader) -> None:
    for tower, name in ((head.class_tower, "cls"), (head.box_tower, "reg")):
        for index in range(len(tower) // 3):
            weights.load_module(tower[3 * index], f"bbox_head.{name}_convs.{index}.conv")
            weights.load_module(tower[3 * index + 1], f"bbox_head.{name}_convs.{index}.gn")
    weights.load_module(head.cls_score, "bbox_head.gfl_cls" if head.distance_bins else "bbox_head.atss_cls")
    if bin_count := head.distance_bins:
        weights.load_module(head.bbox_pred, "bbox_head.gfl_reg")
        projection = weights.pop_tensor("bbox_head.integral.project", [bin_count])
        if not torch.allclose(projection, torch.arange(bin_count).double()):
            raise CheckpointError(f"bbox_head.integral.project is not arange({bin_count}), which is not supported")
        return
    # One convolution predicts ATSS's four box deltas and its centerness.
    for parameter_name, parameter in head.bbox_pred.named_parameters():
        for rows, layer_name in zip(parameter.split(4), ("reg", "centerness"), strict=True):
            rows.copy_(weights.pop_tensor(f"bbox_head.atss_{layer_name}.{parameter_name}", rows.shape))


def _load_weights(model: SingleStageModel, detector: Detector, weights: WeightLoader) -> None:
    assert isinstance(detector, SingleStageDetector)
    load_backbone_and_fpn(detector, weights, model.backbone, "neck.0" if isinstance(model.neck, tuple) else "neck")
    weights.rename_keys({r"(\.spatial_conv_\w+)\.norm\.": r"\1.gn."})
    load_modules(detector.dyhead, weights, "neck.1.dyhead_blocks", _DYHEAD_RENAMES)
    if isinstance(head := detector.dense_head, DenseHead):
        _load_dense_head_weights(head, weights)
    else:
        # The first releases of 2.x named the last layers after their family.
        weights.rename_keys({r"^bbox_head\.(?:fcos|fovea)_(cls|reg|centerness)\.": r"bbox_head.conv_\1."})
        load_modules(head, weights, "bbox_head", pyramid_heads.LAYER_RENAMES[type(model.bbox_head)])
    for name, buffer in head.named_buffers(recurse=False):
        if name in _SCALE_NAMES:
            for level in range(len(buffer)):
                buffer[level] = weights.pop_tensor(f"bbox_head.{_SCALE_NAMES[name]}.{level}.scale", [])
        elif name == "log_moment_scales" and head.uses_moments:
            buffer.copy_(weights.pop_tensor("bbox_head.moment_transfer", [2]))


def convert_model(model: SingleStageModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    necks = model.neck if isinstance(model.neck, tuple) else (model.neck,)
    neck, strides = convert_neck(model.backbone, necks[0])
    if neck is not None and isinstance(dyhead := necks[-1], DyHead):
        neck = replace(neck, dyhead_depth=dyhead.num_blocks)
    head = model.bbox_head.convert(strides, model.test_cfg.nms_pre, convert_nms(model.test_cfg, is_version_3))
    class_count, load_weights = model.bbox_head.num_classes, partial(_load_weights, model)
    return Conversion(convert_backbone(model.backbone), neck, head, class_count, load_weights)
