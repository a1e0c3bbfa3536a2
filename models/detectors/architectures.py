"""The table from a spec to its architecture's class."""

from types import NoneType

from deformserve.models.detector import Detector
from deformserve.models.detectors.centernet import CenterNet
from deformserve.models.detectors.csp import CspDetector
from deformserve.models.detectors.deformable_detr import DeformableDetr
from deformserve.models.detectors.refined_detr import RefinedDetr
from deformserve.models.detectors.single_stage import PYRAMID_HEADS, SingleStageDetector
from deformserve.models.detectors.two_stage import TwoStageDetector
from deformserve.models.spec import (
    CascadeHeadSpec,
    CenterNetSpec,
    DeformableDetrSpec,
    DetectorSpec,
    DetrSpec,
    RefinementHeadSpec,
    RpnSpec,
    RtmDetSpec,
    YoloxSpec,
)

ARCHITECTURES: dict[tuple[type, type], type[Detector]] = {
    (DetrSpec, RefinementHeadSpec): RefinedDetr,
    (RpnSpec, CascadeHeadSpec): TwoStageDetector,
    **{(head_spec, NoneType): SingleStageDetector for head_spec in PYRAMID_HEADS},
    (CenterNetSpec, NoneType): CenterNet,
    (YoloxSpec, NoneType): CspDetector,
    (RtmDetSpec, NoneType): CspDetector,
    (DeformableDetrSpec, NoneType): DeformableDetr,
}
"""By the types of `spec.proposal_generator` and `spec.roi_head`."""


def build_detector(spec: DetectorSpec) -> Detector:
    """Return a randomly initialized detector. Raise `ValueError` if no architecture has the parts in `spec`."""
    part_types = type(spec.proposal_generator), type(spec.roi_head)
    if part_types not in ARCHITECTURES:
        raise ValueError(
            f"unsupported combination: proposal_generator={part_types[0].__name__}, roi_head={part_types[1].__name__}"
        )
    return ARCHITECTURES[part_types](spec)
