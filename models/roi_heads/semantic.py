"""HTC's semantic branch (Chen et al. 2019), whose features also affect the boxes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.layers.convs import ConvRelu
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.roi_heads.poolers import RoiPooler
from deformserve.models.spec import SemanticBranchSpec


class SemanticBranch(nn.Module):
    def __init__(self, spec: SemanticBranchSpec, features: FeatureInfo) -> None:
        super().__init__()
        self.level, width = spec.level, features.channels
        self.lateral_convs = nn.ModuleList(ConvRelu(width, width, 1) for _ in features.strides)
        self.convs = nn.ModuleList(ConvRelu(width, width, 3) for _ in range(spec.depth))
        self.conv_embedding = ConvRelu(width, width, 1)

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        """Fuse every level into one feature map, of the shape of level `self.level`."""
        _, _, height, width = feature_maps[self.level].shape
        laterals = []
        for level, lateral_conv in enumerate(self.lateral_convs):
            x = feature_maps[level]
            if level != self.level:
                x = F.interpolate(x, [height, width], mode="bilinear", align_corners=True)
            laterals.append(lateral_conv(x))
        x = laterals[0]
        for lateral in laterals[1:]:
            x = x + lateral
        for conv in self.convs:
            x = conv(x)
        output: Tensor = self.conv_embedding(x)
        return output


class SemanticPooler(nn.Module):
    """Pools the semantic feature map, and averages blocks of its bins down to `bins` x `bins`."""

    def __init__(self, spec: SemanticBranchSpec, features: FeatureInfo, bins: int) -> None:
        super().__init__()
        self.pooler = RoiPooler(spec.pooler, FeatureInfo(features.channels, [features.strides[spec.level]]))
        self.bins, self.block_side, self.channels = bins, spec.pooler.bins // bins, features.channels

    def forward(self, feature_map: Tensor, rois: Tensor) -> Tensor:
        """Return [N, R, bins * bins * C] for `rois` [N, R, 4]."""
        features = self.pooler([feature_map], rois)[0]
        blocks = features.reshape(-1, self.block_side, self.bins, self.block_side, self.channels)
        return torch.reshape(blocks.mean([1, 3]), (rois.shape[0], rois.shape[1], -1))
