"""The heads of ATSS (Zhang et al. 2020) and GFL (Li et al. 2020), which have one anchor in each cell."""

import torch
from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    compute_cell_grid,
    convert_distances_to_boxes,
)
from deformserve.models.layers.anchors import AnchorGenerator
from deformserve.models.layers.box_coder import BoxCoder
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import DenseSpec


def _build_tower(spec: DenseSpec, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(spec.depth):
        conv = nn.Conv2d(spec.width if index else channels, spec.width, 3, padding=1, bias=False)
        layers += [conv, nn.GroupNorm(spec.norm_groups, spec.width), nn.ReLU()]
    return nn.Sequential(*layers)


class DenseHead(PyramidHead):
    level_scales: Tensor

    def __init__(self, spec: DenseSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        self.distance_bins, self.center_offset = spec.distance_bins or 0, float(spec.anchors.center_offset)
        self.anchor_generator, self.box_coder = AnchorGenerator(spec.anchors), BoxCoder(spec.box_coder)
        self.class_tower, self.box_tower = _build_tower(spec, features.channels), _build_tower(spec, features.channels)
        width, kernel = spec.width if spec.depth else features.channels, spec.predictor_kernel
        self.cls_score = nn.Conv2d(width, class_count, kernel, padding=kernel // 2)
        # ATSS's fifth channel is its centerness.
        self.bbox_pred = nn.Conv2d(width, 4 * self.distance_bins or 5, kernel, padding=kernel // 2)
        self.register_buffer("level_scales", torch.ones(len(features.strides)))

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        logits, regression = self.cls_score(self.class_tower(x)).float(), self.bbox_pred(self.box_tower(x)).float()
        scaled, stride = regression * self.level_scales[level], self.strides[level]
        if self.distance_bins == 0:
            boxes = self.box_coder.decode_maps(self.anchor_generator(x, stride), scaled[:, :4])
            return LevelPredictions(logits.sigmoid(), boxes, [logits, regression], regression[:, 4:].sigmoid(), None)
        probabilities = torch.unflatten(scaled, 1, (4, self.distance_bins)).softmax(2)
        distances = (probabilities * torch.arange(self.distance_bins, device=x.device)[:, None, None]).sum(2)
        boxes = convert_distances_to_boxes(compute_cell_grid(x) + self.center_offset, distances) * stride
        return LevelPredictions(logits.sigmoid(), boxes, [logits, regression], None, None)

    def list_quantized_layers(self) -> list[nn.Module]:
        return [layer for layer in (*self.class_tower, *self.box_tower) if isinstance(layer, nn.Conv2d)]
