"""The head of VFNet (Zhang et al. 2021), which refines and scores a first box from a star of nine points on it."""

import torch
from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    compute_cell_grid,
    convert_distances_to_boxes,
    map_points_to_input,
)
from deformserve.models.dense_heads.tower import Tower
from deformserve.models.geometry import DeformableLayer
from deformserve.models.layers.convs import ConvRelu, GuidedDeformConv
from deformserve.models.layers.point_sets import build_regular_points, spread_points, swap_axes_of_pairs
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import VfNetSpec


class VfNetHead(PyramidHead):
    level_scales: Tensor
    refinement_scales: Tensor
    regular_points: Tensor

    def __init__(self, spec: VfNetSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        width, self.has_box_points = spec.tower.width, True
        self.distance_units, self.center_offset = list(map(float, spec.distance_units)), float(spec.center_offset)
        self.class_tower = Tower(spec.tower, features.channels, "class_tower")
        self.box_tower = Tower(spec.tower, features.channels, "box_tower")
        self.initial_conv = ConvRelu(width, width, 3, norm_groups=spec.tower.norm_groups)
        self.class_conv, self.box_conv = GuidedDeformConv(width, width, 3), GuidedDeformConv(width, width, 3)
        self.cls_score, self.initial_pred, self.bbox_pred = (
            nn.Conv2d(width, channels, 3, padding=1) for channels in (class_count, 4, 4)
        )
        self.register_buffer("level_scales", torch.ones(len(features.strides)))
        self.register_buffer("refinement_scales", torch.ones(len(features.strides)))
        self.register_buffer("regular_points", build_regular_points(), persistent=False)

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        class_features, box_features = self.class_tower(x, outputs)[-1], self.box_tower(x, outputs)[-1]
        initial, stride = self.initial_pred(self.initial_conv(box_features)).float(), self.strides[level]
        # In cells.
        distances = (initial * self.level_scales[level]).exp() * (self.distance_units[level] / stride)
        star = spread_points(-distances[:, :2], torch.zeros_like(distances[:, :2]), distances[:, 2:])
        outputs["star.offsets"] = offsets = swap_axes_of_pairs(star - self.regular_points)
        logits = self.cls_score(self.class_conv(class_features, offsets).relu()).float()
        refinement = self.bbox_pred(self.box_conv(box_features, offsets).relu()).float()
        distances = distances * (refinement * self.refinement_scales[level]).exp()
        boxes = convert_distances_to_boxes(compute_cell_grid(x) + self.center_offset, distances) * stride
        raw_maps = [logits, initial, refinement]
        return LevelPredictions(logits.sigmoid(), boxes, raw_maps, None, map_points_to_input(star, stride))

    def list_branches(self) -> list[list[DeformableLayer]]:
        star = self.box_conv.describe_layer("star")
        return [self.class_tower.deformable_layers, [*self.box_tower.deformable_layers, star]]
