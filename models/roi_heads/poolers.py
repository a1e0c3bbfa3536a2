"""Pools each region of interest into one feature vector, and reports the bins that it read."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deformserve.models.layers.mlp import build_mlp
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.ops import map_windows, pool_multilevel_bins, pool_windows
from deformserve.models.ops.bins import adjust_rois, assign_pyramid_levels, compute_level_scales, compute_roi_bins
from deformserve.models.ops.level_mlps import run_level_mlps
from deformserve.models.ops.windows import compute_pyramid_cells, map_cells_to_pixels
from deformserve.models.spec import PyramidPoolerSpec, RoiPoolerSpec


class PooledBins(NamedTuple):
    regular: Tensor
    """[N, R, rows, columns, 4]."""
    shifted: Tensor
    """[N, R, groups, rows, columns, 4]. There is one group, or one for each class."""
    levels: Tensor
    """[N, R]."""


class RoiPooler(nn.Module):
    """RoIAlign, optionally deformable and modulated. Each pyramid level has its own offset and modulation layers."""

    def __init__(self, spec: RoiPoolerSpec, features: FeatureInfo) -> None:
        super().__init__()
        self.bins, self.sampling_ratio, self.convention = spec.bins, spec.sampling_ratio, spec.convention
        self.gamma, self.finest_scale = float(spec.gamma), float(spec.finest_scale)
        self.scales = [1 / stride for stride in features.strides[: spec.num_levels]]
        self.out_features = features.channels * spec.bins**2
        self.offsets = nn.ModuleList(
            build_mlp([self.out_features, *spec.hidden, 2 * spec.bins**2])
            for _ in range(spec.num_levels * spec.deformable)
        )
        self.modulations = nn.ModuleList(
            build_mlp([self.out_features, *spec.hidden[:1], spec.bins**2])
            for _ in range(spec.num_levels * spec.modulated)
        )

    def pool_bins(self, feature_maps: list[Tensor], bins: Tensor, levels: Tensor) -> Tensor:
        """Return [N, R, bins * bins, C] for `bins` [N, R, bins, bins, 4] on `levels` [N, R]."""
        level_count, is_dcn_v1 = len(self.scales), self.convention == "authors"
        pooled = pool_multilevel_bins(
            feature_maps[:level_count], bins, levels if level_count > 1 else None,
            self.scales, self.sampling_ratio, is_dcn_v1,
        )  # fmt: skip
        return pooled.permute(0, 2, 3, 1).reshape(bins.shape[0], bins.shape[1], self.bins * self.bins, -1)

    def forward(self, feature_maps: list[Tensor], rois: Tensor) -> tuple[Tensor, PooledBins]:
        """Return features [N, R, out_features] for `rois` [N, R, 4], ordered by bin row, bin column and channel."""
        levels = assign_pyramid_levels(rois, self.finest_scale, len(self.scales))
        scales = compute_level_scales(levels, self.scales[0])
        rois = adjust_rois(rois, scales, self.convention)
        shifted = regular = compute_roi_bins(rois, None, scales, self.bins, self.sampling_ratio, self.gamma)
        features = self.pool_bins(feature_maps, regular, levels).flatten(2)
        offset_parameters: list[Tensor] = []
        modulation_parameters: list[Tensor] = []
        # TorchScript cannot pass a module to a function, so each list of MLPs has its own loop.
        for offset_mlp in self.offsets:
            for layer in offset_mlp:  # type: ignore[attr-defined]
                if hasattr(layer, "weight"):
                    offset_parameters += [layer.weight, layer.bias]
        for modulation_mlp in self.modulations:
            for layer in modulation_mlp:  # type: ignore[attr-defined]
                if hasattr(layer, "weight"):
                    modulation_parameters += [layer.weight, layer.bias]
        if len(offset_parameters) > 0:
            offsets = run_level_mlps(features, levels, offset_parameters, len(self.scales))
            offsets = torch.unflatten(offsets, 2, (self.bins, self.bins, 2))
            shifted = compute_roi_bins(rois, offsets, scales, self.bins, self.sampling_ratio, self.gamma)
            pooled = self.pool_bins(feature_maps, shifted, levels)
            if len(modulation_parameters) > 0:
                modulations = run_level_mlps(features, levels, modulation_parameters, len(self.scales))
                pooled = pooled * modulations.sigmoid()[:, :, :, None]
            features = pooled.flatten(2)
        return features, PooledBins(regular, shifted[:, :, None], levels)


class PyramidPooler(nn.Module):
    """Spatial pyramid pooling over the window of cells that each region maps to."""

    def __init__(self, spec: PyramidPoolerSpec, features: FeatureInfo) -> None:
        super().__init__()
        self.levels, self.stride = list(spec.levels), features.strides[0]
        self.out_features = features.channels * sum(level**2 for level in spec.levels)

    def forward(self, feature_maps: list[Tensor], rois: Tensor) -> tuple[Tensor, PooledBins]:
        """Return features [N, R, out_features] for `rois` [N, R, 4]."""
        windows = map_windows(rois, self.stride, feature_maps[0])
        features = pool_windows(feature_maps[0], windows, self.levels).view(rois.shape[0], rois.shape[1], -1)
        cells = torch.cat([compute_pyramid_cells(windows, level) for level in self.levels], 2)
        bins = map_cells_to_pixels(cells, self.stride)[:, :, :, None]
        return features, PooledBins(bins, bins[:, :, None], torch.zeros_like(windows[:, :, 0]))
