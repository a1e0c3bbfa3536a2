"""The spec and the initial weights of a detector to train."""

from collections.abc import Sequence

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from deformserve.models.detector import Detector
from deformserve.models.detectors.refined_detr import RefinedDetr
from deformserve.models.detectors.two_stage import TwoStageDetector
from deformserve.models.importers.default import load_default_detector
from deformserve.models.importers.hub import BACKBONES
from deformserve.models.importers.weights import WeightLoader, load_resnet_weights
from deformserve.models.spec import (
    RESNET_DEPTHS,
    AnchorSpec,
    CascadeHeadSpec,
    DetectorSpec,
    InputSpec,
    NmsSpec,
    PyramidPoolerSpec,
    ReductionSpec,
    ResNetSpec,
    RoiPoolerSpec,
    RpnSpec,
    StageSpec,
)
from deformserve.models.training.config import BackboneName, PaperFamily

_FEATURE_STRIDE = 16


def _fit_anchors(box_sizes: Sequence[float]) -> AnchorSpec:
    """Return four anchor scales that span the 5th to 95th percentile of `box_sizes`, in input pixels."""
    min_scale, max_scale = np.quantile(box_sizes, [0.05, 0.95]) / _FEATURE_STRIDE
    return AnchorSpec(tuple(np.geomspace(min_scale / 1.1, max_scale * 1.1, 4).round(3).tolist()))


def build_paper_spec(
    family: PaperFamily,
    backbone: BackboneName,
    labels: Sequence[str],
    input_spec: InputSpec,
    box_sizes: Sequence[float],
    disable_offsets: bool,
) -> DetectorSpec:
    """Return the architecture of Dai et al. 2017, whose last stage is dilated and ends in three deformable layers.

    Args:
        labels: class names, by label id.
        box_sizes: the square root of each training box's area, in input pixels. The anchors are fitted to these.
        disable_offsets: disable all offsets. SPP-net never has any.
    """
    is_deformable, is_resnet50 = not disable_offsets and family != "spp-net", backbone == "resnet50"
    resnet = ResNetSpec(
        depths=RESNET_DEPTHS[50 if is_resnet50 else 18],
        bottleneck=is_resnet50,
        strides=(1, 2, 2, 1),
        dilations=(1, 1, 1, 2),
        deformable=(0, 0, 0, 3 * is_deformable),
        offset_groups=4,
    )
    # The papers' widths are for ResNet-50. ResNet-18 has a quarter of its channels, and gets half the head width.
    width = 1024 if is_resnet50 else 512
    roi_pooler = RoiPoolerSpec(
        sampling_ratio=4, convention="authors", position_sensitive=family == "r-fcn", deformable=is_deformable
    )
    stage = StageSpec((), class_agnostic=True) if roi_pooler.position_sensitive else StageSpec((width, width))
    proposal_nms = NmsSpec(max_detections=300, iou_threshold=0.7, min_box_size=0)
    rpn = RpnSpec(width // 2, _fit_anchors(box_sizes), pre_nms_topk=6000, nms=proposal_nms)
    detection_nms = NmsSpec(max_detections=100, iou_threshold=0.5, score_threshold=0.05)
    roi_head = CascadeHeadSpec(PyramidPoolerSpec() if family == "spp-net" else roi_pooler, (stage,), detection_nms)
    neck = ReductionSpec(width if roi_pooler.position_sensitive else width // 4)
    return DetectorSpec(family, tuple(labels), 0.5, input_spec, resnet, rpn, roi_head, neck)


def initialize_from_pretrained(spec: DetectorSpec, backbone: BackboneName) -> Detector:
    """Return a two-stage detector with an ImageNet backbone, zero offsets and near-zero predictions.

    The batch norms are folded, and the stem and the first stage are frozen.
    """
    detector = TwoStageDetector(spec)
    weights = WeightLoader(load_file(BACKBONES[backbone].fetch_file("model.safetensors")))
    load_resnet_weights(detector.backbone, weights, "", load_offsets=False)
    weights.discard_keys("fc.")
    weights.check_unexpected_keys()
    offset_parameters = {parameter for layer in detector.list_offset_layers() for parameter in layer.parameters()}
    for parameter in offset_parameters:
        nn.init.zeros_(parameter)
    for predictor, std in detector.list_predictors().items():
        for parameter in predictor.parameters():
            if parameter not in offset_parameters:
                nn.init.normal_(parameter, std=std)
    for frozen_module in (detector.backbone.stem, detector.backbone.stages[0]):
        frozen_module.requires_grad_(False)
    return detector


@torch.no_grad()
def initialize_default_head(long_side: int, disable_offsets: bool) -> Detector:
    """Return the default detector, with only its neck and RoI head trainable.

    Args:
        long_side: the input size, in pixels.
        disable_offsets: set the offset layers to zero, and freeze them.
    """
    detector = load_default_detector()
    detector.set_long_side(long_side)
    assert isinstance(detector, RefinedDetr)
    detector.neck.requires_grad_()
    detector.roi_head.requires_grad_()
    if disable_offsets:
        for layer in detector.list_offset_layers():
            for parameter in layer.requires_grad_(False).parameters():
                parameter.zero_()
    return detector
