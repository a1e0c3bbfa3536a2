"""Real detectors of each family, small enough to export and serve in seconds."""

import torch
from msgspec.structs import replace

from deformserve.models.detectors.architectures import build_detector
from deformserve.models.spec import (
    AnchorSpec,
    CascadeHeadSpec,
    DenseSpec,
    DetectorSpec,
    DetrSpec,
    FpnSpec,
    InputSpec,
    NmsSpec,
    PyramidPoolerSpec,
    ReductionSpec,
    RefinementHeadSpec,
    ResNetSpec,
    RoiPoolerSpec,
    RpnSpec,
    StageSpec,
)

SPEC = DetectorSpec(
    name="tiny",
    labels=("ant", "Bumble bee", "<b>cat</b>"),
    threshold=0.2,
    input=InputSpec(long_side=128),
    backbone=ResNetSpec(width=8, depths=(1, 1, 1, 1)),
    proposal_generator=DetrSpec(width=16, heads=2, hidden=32, layers=1, queries=6),
    roi_head=RefinementHeadSpec(width=16),
)


_ANCHORS = AnchorSpec((2.0, 4.0))
_DETECTION_NMS = NmsSpec(max_detections=12, iou_threshold=0.5, score_threshold=0.05)
_RPN = RpnSpec(16, _ANCHORS, 60, NmsSpec(max_detections=20, iou_threshold=0.7, min_box_size=0))
_STAGE = StageSpec((24, 24))
_DCN_V1_POOLER = RoiPoolerSpec(bins=3, sampling_ratio=4, convention="authors", deformable=True)
_DILATED_RESNET = ResNetSpec(
    8,
    (1, 1, 1, 2),
    bottleneck=False,
    strides=(1, 2, 2, 1),
    dilations=(1, 1, 1, 2),
    deformable=(0, 0, 0, 3),
    offset_groups=2,
)
_RESNEXT = ResNetSpec(4, (1, 1, 2, 1), groups=2, stride_first=True, deformable=(0, 1, 2, 1), modulated=True)
# The backbone, proposal generator, RoI head and neck.
_FAMILY_COMPONENTS = {
    "spp-net": (
        replace(_DILATED_RESNET, deformable=(0, 0, 0, 0)),
        _RPN,
        CascadeHeadSpec(PyramidPoolerSpec(), (_STAGE,), _DETECTION_NMS),
        ReductionSpec(8),
    ),
    "faster-rcnn": (
        _DILATED_RESNET,
        _RPN,
        CascadeHeadSpec(_DCN_V1_POOLER, (_STAGE,), _DETECTION_NMS),
        ReductionSpec(8),
    ),
    "r-fcn": (
        _DILATED_RESNET,
        _RPN,
        CascadeHeadSpec(
            replace(_DCN_V1_POOLER, position_sensitive=True), (StageSpec((), class_agnostic=True),), _DETECTION_NMS
        ),
        ReductionSpec(16),
    ),
    "cascade": (
        _RESNEXT,
        _RPN,
        CascadeHeadSpec(
            RoiPoolerSpec(3, deformable=True, modulated=True, hidden=(8, 8), num_levels=4, finest_scale=12),
            (_STAGE, _STAGE),
            _DETECTION_NMS,
        ),
        FpnSpec(8),
    ),
    "atss": (
        _RESNEXT,
        DenseSpec(8, 1, 2, AnchorSpec((4.0,), (1.0,)), 30, _DETECTION_NMS, _STAGE.box_coder),
        None,
        FpnSpec(8, 1, extra="on_output"),
    ),
}
FAMILIES = {
    name: DetectorSpec(name, SPEC.labels, SPEC.threshold, SPEC.input, *components)
    for name, components in _FAMILY_COMPONENTS.items()
}


def build_tiny_detector(seed=0, spec=SPEC):
    """Build `SPEC` or a spec in `FAMILIES`, with random weights scaled so that every output depends on the image."""
    torch.manual_seed(seed)
    detector = build_detector(spec).eval().requires_grad_(False)
    for name, weight in detector.named_parameters():
        if weight.dim() > 1 and name != "proposal_generator.query_embed":
            torch.nn.init.kaiming_normal_(weight, nonlinearity="relu" if name.startswith("backbone") else "linear")
            if spec is not SPEC and ("bbox_pred" in name or "offset" in name or "cls_score" in name):
                weight *= 0.2
    return detector
