"""CenterNet, with or without deformable convolutions in its neck."""

from functools import partial
from typing import Any, Literal

from torch import nn

from deformserve.models.detector import Detector
from deformserve.models.detectors.centernet import CenterNet
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    Conversion,
    convert_backbone,
    find_first_stage,
)
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveInt,
    build_unsupported_error,
    require_value,
)
from deformserve.models.importers.mmdetection.weights import load_backbone_and_fpn, load_modules
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.spec import CenterNetSpec, DeconvNeckSpec


class DeconvNeck(ConfigSection, frozen=True):
    type: Literal["CTResNetNeck"]
    num_deconv_filters: tuple[PositiveInt, ...]
    num_deconv_kernels: tuple[Literal[4], ...]
    in_channels: PositiveInt | None = None
    in_channel: PositiveInt | None = None
    """The name in 2.x."""
    use_dcn: bool = True


class CenterNetHead(schema.Head, frozen=True):
    type: Literal["CenterNetHead"]
    num_classes: PositiveInt
    feat_channels: PositiveInt | None = None
    in_channels: PositiveInt | None = None
    feat_channel: PositiveInt = 64
    """The name in 2.x, as is the next."""
    in_channel: PositiveInt | None = None


class CenterNetTestConfig(ConfigSection, frozen=True):
    topk: PositiveInt
    local_maximum_kernel: Literal[1, 3, 5, 7, 9]
    max_per_img: Any = None
    """Only test-time augmentation uses it, and `nms` and `nms_cfg`."""
    nms: Any = None
    nms_cfg: Any = None


class CenterNetModel(schema.Model, frozen=True):
    type: Literal["CenterNet"]
    backbone: schema.ResNet
    neck: DeconvNeck
    bbox_head: CenterNetHead
    test_cfg: CenterNetTestConfig


_HEAD_RENAMES = {
    "^class_conv": "heatmap_head.0",
    "^cls_score": "heatmap_head.2",
    "^size_conv": "wh_head.0",
    "^size_pred": "wh_head.2",
    "^center_conv": "offset_head.0",
    "^center_pred": "offset_head.2",
}


def _load_weights(model: CenterNetModel, detector: Detector, weights: WeightLoader) -> None:
    assert isinstance(detector, CenterNet)
    load_backbone_and_fpn(detector, weights, model.backbone)
    pairs = zip(detector.neck.convs, detector.neck.upsamples, strict=True)
    layers = nn.ModuleList(layer for pair in pairs for layer in pair)
    load_modules(layers, weights, "neck.deconv_layers", epsilon=schema.BatchNorm().eps)
    load_modules(detector.dense_head, weights, "bbox_head", _HEAD_RENAMES)


def convert_model(model: CenterNetModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    head, test_cfg, widths = model.bbox_head, model.test_cfg, model.neck.num_deconv_filters
    find_first_stage(model.backbone.out_indices[-1:])
    require_value("model.backbone.strides", model.backbone.strides, (1, 2, 2, 2))
    if not 0 < len(widths) <= 5:
        raise build_unsupported_error("model.neck.num_deconv_filters", widths, "expected 1 to 5 entries")
    neck = DeconvNeckSpec(widths, model.neck.use_dcn)
    spec = CenterNetSpec(head.feat_channels or head.feat_channel, test_cfg.topk, test_cfg.local_maximum_kernel)
    return Conversion(convert_backbone(model.backbone), neck, spec, head.num_classes, partial(_load_weights, model))
