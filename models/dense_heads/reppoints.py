"""The head of RepPoints (Yang et al. 2019), which predicts nine points, samples at them, and then refines them."""

import torch
from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    map_points_to_input,
)
from deformserve.models.dense_heads.tower import Tower
from deformserve.models.geometry import DeformableLayer
from deformserve.models.layers.convs import ConvRelu, GuidedDeformConv
from deformserve.models.layers.point_sets import build_regular_points, spread_points, swap_axes_of_pairs
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import RepPointsSpec


def _regress_grid(boxes: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `deltas` [N, 4, H, W] to `boxes`. Return the 3 x 3 grids of points over the new boxes, and those boxes."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-6)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2 + sizes * deltas[:, :2]
    half_sizes = sizes * deltas[:, 2:].exp() / 2
    low, high = centers - half_sizes, centers + half_sizes
    return spread_points(low, centers, high), torch.cat([low, high], 1)


class RepPointsHead(PyramidHead):
    log_moment_scales: Tensor
    regular_points: Tensor

    def __init__(self, spec: RepPointsSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        self.uses_moments, self.on_grid, self.has_box_points = spec.transform == "moment", spec.on_grid, True
        self.bounding_point_count = 4 if spec.transform == "partial_minmax" else 9
        self.initial_radius, width = spec.initial_side / 2, spec.point_width
        self.class_tower = Tower(spec.tower, features.channels, "class_tower")
        self.box_tower = Tower(spec.tower, features.channels, "box_tower")
        self.initial_conv = ConvRelu(spec.tower.width, width, 3)
        self.class_conv, self.box_conv = (GuidedDeformConv(spec.tower.width, width, 3) for _ in range(2))
        self.cls_score = nn.Conv2d(width, class_count, 1)
        self.initial_pred, self.bbox_pred = (nn.Conv2d(width, 4 if spec.on_grid else 18, 1) for _ in range(2))
        self.register_buffer("log_moment_scales", torch.zeros(2))
        self.register_buffer("regular_points", build_regular_points(), persistent=False)

    def convert_points_to_boxes(self, points: Tensor) -> Tensor:
        """Return boxes [N, 4, H, W] for `points` [N, 18, H, W]."""
        pairs = torch.unflatten(points, 1, (9, 2))[:, : self.bounding_point_count]
        if not self.uses_moments:
            return torch.cat([pairs.amin(1), pairs.amax(1)], 1)
        means = pairs.mean(1)
        deviations = pairs - means[:, None]
        half_sizes = ((deviations * deviations).sum(1) / 8).sqrt() * self.log_moment_scales.exp()[:, None, None]
        return torch.cat([means - half_sizes, means + half_sizes], 1)

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        class_features, box_features = self.class_tower(x, outputs)[-1], self.box_tower(x, outputs)[-1]
        initial, stride = self.initial_pred(self.initial_conv(box_features)).float(), self.strides[level]
        points = self.regular_points * self.initial_radius
        grid_boxes = torch.cat([points[:, :2], points[:, 16:]], 1)
        if self.on_grid:
            points, grid_boxes = _regress_grid(grid_boxes, initial)
        else:
            points = points + swap_axes_of_pairs(initial)
        outputs["points.offsets"] = offsets = swap_axes_of_pairs(points - self.regular_points)
        logits = self.cls_score(self.class_conv(class_features, offsets).relu()).float()
        refinement = self.bbox_pred(self.box_conv(box_features, offsets).relu()).float()
        points = _regress_grid(grid_boxes, refinement)[0] if self.on_grid else points + swap_axes_of_pairs(refinement)
        boxes, raw_maps = map_points_to_input(self.convert_points_to_boxes(points), stride), [logits, refinement]
        return LevelPredictions(logits.sigmoid(), boxes, raw_maps, None, map_points_to_input(points, stride))

    def list_branches(self) -> list[list[DeformableLayer]]:
        return [[self.box_conv.describe_layer("points")]]
