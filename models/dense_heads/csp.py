"""The heads of YOLOX (Ge et al. 2021) and RTMDet (Lyu et al. 2022), in which each level has its own layers."""

import torch
from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    compute_cell_grid,
    convert_distances_to_boxes,
)
from deformserve.models.layers.csp import build_conv
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import CspHeadSpec, RtmDetSpec, YoloxSpec


class LevelPredictor(nn.Module):
    def __init__(self, spec: CspHeadSpec, channels: int, class_count: int, kernel: int, has_objectness: bool) -> None:
        super().__init__()
        in_channels = [channels] + [spec.width] * (spec.depth - 1)
        self.class_tower, self.box_tower = (
            nn.Sequential(*(build_conv(width, spec.width, spec.depthwise) for width in in_channels)) for _ in range(2)
        )
        self.cls_score = nn.Conv2d(spec.width, class_count, kernel, padding=kernel // 2)
        self.bbox_pred = nn.Conv2d(spec.width, 4, kernel, padding=kernel // 2)
        self.objectness = nn.Conv2d(spec.width, 1, kernel, padding=kernel // 2) if has_objectness else None

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the class logits, the box regression and any objectness logits, each fp32 [N, channels, H, W]."""
        box_features = self.box_tower(x)
        raw_maps = [self.cls_score(self.class_tower(x)).float(), self.bbox_pred(box_features).float()]
        if self.objectness is not None:
            raw_maps.append(self.objectness(box_features).float())
        return raw_maps


class CspHead(PyramidHead):
    def __init__(
        self, spec: CspHeadSpec, features: FeatureInfo, class_count: int, topk: int, kernel: int, has_objectness: bool
    ) -> None:
        super().__init__(features, class_count, topk, spec.nms)
        self.predictors = nn.ModuleList(
            LevelPredictor(spec, features.channels, class_count, kernel, has_objectness) for _ in features.strides
        )

    def decode_level(self, raw_maps: list[Tensor], stride: int) -> LevelPredictions:
        raise NotImplementedError

    def predict_levels(self, feature_maps: list[Tensor], outputs: dict[str, Tensor]) -> list[LevelPredictions]:
        predictions: list[LevelPredictions] = []
        for level, predictor in enumerate(self.predictors):
            predictions.append(self.decode_level(predictor(feature_maps[level]), self.strides[level]))
        return predictions


class YoloxHead(CspHead):
    def __init__(self, spec: YoloxSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(spec, features, class_count, topk=0, kernel=1, has_objectness=True)
        self.clips_boxes = False

    def decode_level(self, raw_maps: list[Tensor], stride: int) -> LevelPredictions:
        logits, regression, objectness = raw_maps
        centers, half_sizes = compute_cell_grid(regression) + regression[:, :2], regression[:, 2:].exp() / 2
        boxes = torch.cat([centers - half_sizes, centers + half_sizes], 1) * stride
        return LevelPredictions(logits.sigmoid() * objectness.sigmoid(), boxes, raw_maps, None, None)

    def select_candidates(self, confidences: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every cell is a candidate, for its most likely class."""
        top_confidences, labels = confidences.flatten(2).max(1)
        return top_confidences, torch.arange(labels.shape[1], device=labels.device).expand_as(labels), labels


class RtmDetHead(CspHead):
    def __init__(self, spec: RtmDetSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(spec, features, class_count, spec.pre_nms_topk, spec.predictor_kernel, spec.has_objectness)
        self.exponential_distances, self.center_offset = spec.exponential_distances, float(spec.center_offset)

    def decode_level(self, raw_maps: list[Tensor], stride: int) -> LevelPredictions:
        confidences, regression = raw_maps[0].sigmoid(), raw_maps[1]
        if len(raw_maps) > 2:
            confidences = (confidences * raw_maps[2].sigmoid()).sqrt()
        distances = regression.exp() if self.exponential_distances else regression
        boxes = convert_distances_to_boxes(compute_cell_grid(regression) + self.center_offset, distances) * stride
        return LevelPredictions(confidences, boxes, raw_maps, None, None)
