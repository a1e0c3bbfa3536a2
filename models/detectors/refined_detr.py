"""The default architecture: DETR proposes boxes, and a deformable neck and RoI head refine and rescore them."""

import torch
from torch import Tensor, nn

from deformserve.models.boxes import clip
from deformserve.models.detector import CONV_OFFSET_LR_MULTIPLIER, Detector
from deformserve.models.necks.deformable import DeformableNeck
from deformserve.models.outputs import build_output_schema
from deformserve.models.roi_heads.refinement import RefinementRoIHead
from deformserve.models.spec import DetectorSpec, DetrSpec, RefinementHeadSpec
from deformserve.models.transformers.detr import DetrTransformer


class RefinedDetr(Detector):
    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        detr, head = spec.proposal_generator, spec.roi_head
        assert isinstance(detr, DetrSpec) and isinstance(head, RefinementHeadSpec)
        self.proposal_generator = DetrTransformer(detr, self.backbone.channels[3], len(spec.labels))
        self.neck = DeformableNeck(self.backbone.channels, self.backbone.receptive_fields, detr.width, head.width)
        layers = self.neck.deformable_layers
        self.roi_head = RefinementRoIHead(head, detr.width, layers[-1].output_field.stride)
        self.declare_outputs(build_output_schema(layers, uses_nms=False, bins="grid", pyramid=head.levels))

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, image_bounds = self.extract_features(pixels, sizes, outputs)
        normalized_boxes, probabilities, queries, memory = self.proposal_generator(feature_maps[3])
        confidence, labels = probabilities.max(2)
        features = self.neck(feature_maps, memory, outputs)
        boxes, scores, regular, shifted = self.roi_head(features, normalized_boxes * image_bounds, confidence, queries)
        outputs["boxes"], outputs["scores"], outputs["labels"] = clip(boxes, image_bounds), scores, labels
        outputs["counts"] = torch.full_like(labels[:, 0], labels.shape[1])
        outputs["bins.regular"], outputs["bins.shifted"] = regular, shifted
        return outputs

    def list_quantized_layers(self) -> list[nn.Module]:
        parts = self.backbone, self.proposal_generator, self.neck, self.roi_head
        return [layer for part in parts for layer in part.list_quantized_layers()]

    def list_offset_layers(self) -> dict[nn.Module, float]:
        layers = [*self.neck.list_offset_layers(), self.roi_head.offset]
        return super().list_offset_layers() | dict.fromkeys(layers, CONV_OFFSET_LR_MULTIPLIER)
