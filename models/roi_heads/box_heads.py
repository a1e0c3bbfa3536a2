"""The stages of a RoI head.

Each maps feature maps and regions [N, R, 4] to logits [N, R, classes + 1] with the background last, box deltas
[N, R, classes or 1, 4], and the pooled bins.
"""

import torch
from torch import Tensor, nn

from deformserve.models.layers.box_coder import BoxCoder
from deformserve.models.layers.mlp import build_mlp
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.ops.bins import compute_group_bins
from deformserve.models.ops.roi_pool import pool_group_bins
from deformserve.models.roi_heads.poolers import PooledBins, PyramidPooler, RoiPooler
from deformserve.models.roi_heads.semantic import SemanticPooler
from deformserve.models.spec import PyramidPoolerSpec, RoiPoolerSpec, SemanticBranchSpec, StageSpec


class FcBoxHead(nn.Module):
    """The head of SPP-net and Faster R-CNN: pooling, then fully connected layers."""

    def __init__(
        self,
        spec: StageSpec,
        pooler: RoiPoolerSpec | PyramidPoolerSpec,
        features: FeatureInfo,
        class_count: int,
        semantic: SemanticBranchSpec | None = None,
    ) -> None:
        super().__init__()
        self.pooler = (
            RoiPooler(pooler, features) if isinstance(pooler, RoiPoolerSpec) else PyramidPooler(pooler, features)
        )
        self.semantic_pooler = None
        if semantic is not None and isinstance(pooler, RoiPoolerSpec):
            self.semantic_pooler = SemanticPooler(semantic, features, pooler.bins)
        self.hidden = build_mlp([self.pooler.out_features, *spec.hidden])
        self.cls_score = nn.Linear(spec.hidden[-1], class_count + 1)
        self.bbox_pred = nn.Linear(spec.hidden[-1], 4 if spec.class_agnostic else 4 * class_count)
        self.box_coder = BoxCoder(spec.box_coder)

    def forward(self, feature_maps: list[Tensor], rois: Tensor) -> tuple[Tensor, Tensor, PooledBins]:
        features, pooled_bins = self.pooler(feature_maps, rois)
        if self.semantic_pooler is not None:
            features = features + self.semantic_pooler(feature_maps[-1], rois)
        x = self.hidden(features).relu()
        return self.cls_score(x).float(), torch.unflatten(self.bbox_pred(x).float(), 2, (-1, 4)), pooled_bins

    def list_offset_layers(self) -> list[nn.Module]:
        return list(self.pooler.offsets) if isinstance(self.pooler, RoiPooler) else []

    def list_quantized_layers(self) -> list[nn.Module]:
        return [layer for layer in self.hidden if isinstance(layer, nn.Linear)]


class PositionSensitivePredictor(nn.Module):
    """Predicts `out_features` values as means over position-sensitive bins. Each of `groups` has its own offsets."""

    def __init__(self, spec: RoiPoolerSpec, features: FeatureInfo, out_features: int, groups: int) -> None:
        super().__init__()
        self.bins, self.sampling_ratio, self.convention = spec.bins, spec.sampling_ratio, spec.convention
        self.gamma, self.scale, self.groups = float(spec.gamma), 1 / features.strides[0], groups
        self.scores = nn.Conv2d(features.channels, spec.bins**2 * out_features, 1)
        self.offsets = nn.Conv2d(features.channels, spec.bins**2 * groups * 2, 1) if spec.deformable else None

    def compute_bins(self, rois: Tensor, offsets: Tensor | None) -> Tensor:
        return compute_group_bins(
            rois, offsets, self.scale, self.bins, self.sampling_ratio, self.gamma, self.convention
        )

    def pool_bins(self, feature_map: Tensor, bins: Tensor) -> Tensor:
        """Return [N, R, D, bins, bins] for `bins` [N, R, groups, bins, bins, 4]."""
        pooled = pool_group_bins(feature_map, bins, self.scale, self.sampling_ratio, self.convention == "authors")
        return pooled.reshape(bins.shape[0], bins.shape[1], -1, self.bins, self.bins)

    def forward(self, feature_map: Tensor, rois: Tensor) -> tuple[Tensor, PooledBins]:
        """Return predictions [N, R, out_features] for `rois` [N, R, 4]."""
        shifted = regular = self.compute_bins(rois, None)
        if self.offsets is not None:
            offset_planes = torch.unflatten(self.pool_bins(self.offsets(feature_map), regular), 2, (self.groups, 2))
            shifted = self.compute_bins(rois, offset_planes.permute(0, 1, 2, 4, 5, 3))
        predictions = self.pool_bins(self.scores(feature_map), shifted).float().mean([3, 4])
        return predictions, PooledBins(regular[:, :, 0], shifted, torch.zeros_like(rois[:, :, 0], dtype=torch.int64))


class PositionSensitiveBoxHead(nn.Module):
    """R-FCN's head (Dai et al. 2016). Each class has its own offsets, and box regression has one more set."""

    def __init__(self, spec: StageSpec, pooler: RoiPoolerSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__()
        self.cls_score = PositionSensitivePredictor(pooler, features, class_count + 1, class_count + 1)
        self.bbox_pred = PositionSensitivePredictor(pooler, features, 4, 1)
        self.box_coder = BoxCoder(spec.box_coder)

    def forward(self, feature_maps: list[Tensor], rois: Tensor) -> tuple[Tensor, Tensor, PooledBins]:
        logits, pooled_bins = self.cls_score(feature_maps[0], rois)
        return logits, self.bbox_pred(feature_maps[0], rois)[0][:, :, None], pooled_bins

    def list_offset_layers(self) -> list[nn.Module]:
        return [layer for layer in (self.cls_score.offsets, self.bbox_pred.offsets) if layer is not None]

    def list_quantized_layers(self) -> list[nn.Module]:
        return []
