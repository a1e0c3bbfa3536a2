"""SPP-net, Faster R-CNN, Cascade R-CNN and R-FCN: an RPN proposes regions, and a RoI head classifies them."""

import torch
from torch import Tensor, nn

from deformserve.models.boxes import attach_raw_predictions
from deformserve.models.dense_heads.rpn import RpnHead
from deformserve.models.detector import CONV_OFFSET_LR_MULTIPLIER, FC_OFFSET_LR_MULTIPLIER, Detector
from deformserve.models.necks.build import build_neck, find_trace_starts
from deformserve.models.outputs import build_output_schema
from deformserve.models.roi_heads.box_heads import PositionSensitiveBoxHead
from deformserve.models.roi_heads.cascade import CascadeRoIHead
from deformserve.models.spec import CascadeHeadSpec, DetectorSpec, PyramidPoolerSpec, RpnSpec


class TwoStageDetector(Detector):
    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        rpn, head = spec.proposal_generator, spec.roi_head
        assert isinstance(rpn, RpnSpec) and isinstance(head, CascadeHeadSpec)
        self.neck, rpn_features, roi_features = build_neck(spec.neck, self.backbone)
        self.proposal_generator = RpnHead(rpn, rpn_features)
        self.roi_head = CascadeRoIHead(head, roi_features, len(spec.labels))
        pyramid = head.pooler.levels if isinstance(head.pooler, PyramidPoolerSpec) else ()
        schema = build_output_schema(
            self.backbone.list_deformable_layers(),
            uses_nms=True,
            trace_starts=find_trace_starts(spec.neck, self.backbone),
            bins="pyramid" if pyramid else "grid",
            pyramid=pyramid,
            has_raw_predictions=True,
        )
        self.declare_outputs(schema)

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, image_bounds = self.extract_features(pixels, sizes, outputs)
        rpn_maps, roi_maps = self.neck(feature_maps)
        proposals, valid_mask, rpn_predictions = self.proposal_generator(rpn_maps, image_bounds)
        detections, head_predictions = self.roi_head(roi_maps, proposals, valid_mask, image_bounds)
        outputs.update(detections)
        return attach_raw_predictions(outputs, torch.cat([rpn_predictions, head_predictions], 1))

    def list_quantized_layers(self) -> list[nn.Module]:
        parts = self.backbone, self.neck, self.proposal_generator, self.roi_head
        return [layer for part in parts for layer in part.list_quantized_layers()]

    def list_offset_layers(self) -> dict[nn.Module, float]:
        layers = super().list_offset_layers()
        for stage in self.roi_head.list_stages():
            is_convolutional = isinstance(stage, PositionSensitiveBoxHead)
            multiplier = CONV_OFFSET_LR_MULTIPLIER if is_convolutional else FC_OFFSET_LR_MULTIPLIER
            layers |= dict.fromkeys(stage.list_offset_layers(), multiplier)
        return layers

    def list_predictors(self) -> dict[nn.Module, float]:
        """Return the layers that predict logits or box deltas, each with its initial standard deviation."""
        predictors: dict[nn.Module, float] = {}
        for head in (self.proposal_generator, *self.roi_head.list_stages()):
            predictors |= {head.cls_score: 0.01, head.bbox_pred: 0.001}
        return predictors
