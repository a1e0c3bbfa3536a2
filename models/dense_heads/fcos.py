"""The head of FCOS (Tian et al. 2019)."""

import torch
from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    compute_cell_grid,
    convert_distances_to_boxes,
)
from deformserve.models.dense_heads.tower import Tower
from deformserve.models.geometry import DeformableLayer
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import FcosSpec


class FcosHead(PyramidHead):
    level_scales: Tensor

    def __init__(self, spec: FcosSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        self.distances_in_strides = spec.distances_in_strides
        self.centerness_on_box_tower = spec.centerness_on_box_tower
        self.class_tower = Tower(spec.tower, features.channels, "class_tower")
        self.box_tower = Tower(spec.tower, features.channels, "box_tower")
        self.cls_score, self.bbox_pred, self.centerness = (
            nn.Conv2d(spec.tower.width, channels, 3, padding=1) for channels in (class_count, 4, 1)
        )
        self.register_buffer("level_scales", torch.ones(len(features.strides)))

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        class_features, box_features = self.class_tower(x, outputs)[-1], self.box_tower(x, outputs)[-1]
        logits, regression = self.cls_score(class_features).float(), self.bbox_pred(box_features).float()
        centerness = self.centerness(box_features if self.centerness_on_box_tower else class_features).float()
        scaled, stride = regression * self.level_scales[level], self.strides[level]
        distances = scaled.relu() * stride if self.distances_in_strides else scaled.exp()
        boxes = convert_distances_to_boxes((compute_cell_grid(x) + 0.5) * stride, distances)
        return LevelPredictions(logits.sigmoid(), boxes, [logits, regression, centerness], centerness.sigmoid(), None)

    def list_branches(self) -> list[list[DeformableLayer]]:
        return [self.class_tower.deformable_layers, self.box_tower.deformable_layers]
