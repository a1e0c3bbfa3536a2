"""The head of TOOD (Feng et al. 2021), which reads each side of a box from the prediction of a nearby cell."""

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
from deformserve.models.layers.anchors import AnchorGenerator
from deformserve.models.layers.box_coder import BoxCoder
from deformserve.models.layers.convs import ConvRelu
from deformserve.models.layers.point_sets import swap_axes_of_pairs
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.ops import deform_conv2d
from deformserve.models.spec import ToodSpec, TowerSpec


class TaskDecomposition(nn.Module):
    """Weights each layer of a tower by attention, and reduces their concatenation to the tower's width."""

    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.width, channels, hidden = spec.width, spec.width * spec.depth, spec.width // 8
        self.layer_attention = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, spec.depth, 1), nn.Sigmoid()
        )
        self.reduction_conv = ConvRelu(channels, spec.width, 1, norm_groups=spec.norm_groups)

    def forward(self, features: Tensor, means: Tensor) -> Tensor:
        """Return [N, width, H, W] for `features` [N, C, H, W], whose spatial `means` are [N, C, 1, 1]."""
        weights = self.layer_attention(means).expand(-1, -1, self.width, -1).reshape(means.shape)
        output: Tensor = self.reduction_conv(features * weights)
        return output


class ToodHead(PyramidHead):
    level_scales: Tensor
    identity_weight: Tensor

    def __init__(self, spec: ToodSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        width, self.has_box_points, self.clips_boxes = spec.tower.width, True, False
        self.anchor_generator, self.center_offset = AnchorGenerator(spec.anchors), float(spec.anchors.center_offset)
        self.box_coder = None if spec.box_coder is None else BoxCoder(spec.box_coder)
        self.tower = Tower(spec.tower, features.channels, "tower")
        self.class_decomposition, self.box_decomposition = TaskDecomposition(spec.tower), TaskDecomposition(spec.tower)
        self.alignment_conv, self.offset_conv = (ConvRelu(width * spec.tower.depth, width // 4, 1) for _ in range(2))
        self.alignment_pred, self.offset_pred = (nn.Conv2d(width // 4, channels, 3, padding=1) for channels in (1, 8))
        self.cls_score, self.bbox_pred = (nn.Conv2d(width, channels, 3, padding=1) for channels in (class_count, 4))
        self.register_buffer("level_scales", torch.ones(len(features.strides)))
        self.register_buffer("identity_weight", torch.ones(4, 1, 1, 1), persistent=False)

    def decode_boxes(self, regression: Tensor, level: int) -> Tensor:
        """Return boxes [N, 4, H, W] in cells."""
        if self.box_coder is not None:
            anchors = self.anchor_generator(regression, 1)
            return self.box_coder.decode_maps(anchors, regression * self.level_scales[level])
        centers = compute_cell_grid(regression) + self.center_offset
        return convert_distances_to_boxes(centers, regression.exp() * self.level_scales[level])

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        features, stride = torch.cat(self.tower(x, outputs)[1:], 1), self.strides[level]
        means = features.mean([2, 3], keepdim=True)
        logits = self.cls_score(self.class_decomposition(features, means)).float()
        regression = self.bbox_pred(self.box_decomposition(features, means)).float()
        alignment = self.alignment_pred(self.alignment_conv(features)).float()
        offsets = self.offset_pred(self.offset_conv(features)).float()
        own_boxes = self.decode_boxes(regression, level)
        boxes = deform_conv2d(own_boxes, offsets, self.identity_weight)
        is_ordered = (boxes[:, :1] <= boxes[:, 2:3]) & (boxes[:, 1:2] <= boxes[:, 3:])
        return LevelPredictions(
            (logits.sigmoid() * alignment.sigmoid()).sqrt(),
            torch.where(is_ordered, boxes, own_boxes) * stride,
            [logits, regression, alignment, offsets],
            None,
            map_points_to_input(swap_axes_of_pairs(offsets) * is_ordered, stride),
        )

    def list_branches(self) -> list[list[DeformableLayer]]:
        return [self.tower.deformable_layers]
