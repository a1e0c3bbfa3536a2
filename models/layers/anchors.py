"""Anchor boxes on a feature map's grid."""

import torch
from torch import Tensor, nn

from deformserve.models.spec import AnchorSpec


class AnchorGenerator(nn.Module):
    base_anchors: Tensor
    y_mask: Tensor

    def __init__(self, spec: AnchorSpec) -> None:
        super().__init__()
        half_sizes = [
            (scale / 2 / ratio**0.5, scale / 2 * ratio**0.5) for ratio in spec.ratios for scale in spec.scales
        ]
        base_anchors = torch.tensor([[-x, -y, x, y] for x, y in half_sizes]) + spec.center_offset
        self.register_buffer("base_anchors", base_anchors, persistent=False)
        self.register_buffer("y_mask", torch.tensor([0.0, 1.0, 0.0, 1.0]), persistent=False)
        self.anchors_per_cell = len(half_sizes)

    def forward(self, feature_map: Tensor, stride: int) -> Tensor:
        """Return anchors [H * W * A, 4] for `feature_map` [N, C, H, W], ordered by row, column, ratio and scale."""
        _, _, rows, columns = feature_map.shape
        x = torch.arange(columns, device=feature_map.device).float()[:, None, None]
        y = torch.arange(rows, device=feature_map.device).float()[:, None]
        # A whole row is the last axis, because ONNX runtimes broadcast slowly over a short one.
        first_row = (x * (1 - self.y_mask) * stride + self.base_anchors * stride).flatten()
        return (first_row + y * (self.y_mask * stride).repeat(columns * self.anchors_per_cell)).reshape(-1, 4)
