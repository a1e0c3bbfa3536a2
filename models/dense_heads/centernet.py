"""The head of CenterNet (Zhou et al. 2019), which detects the peaks of a heat map for each class, with no NMS."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.boxes import (
    convert_to_corners,
    flatten_predictions,
    sample_raw_predictions,
    select_topk_padded,
    take,
)
from deformserve.models.dense_heads.head import compute_cell_grid
from deformserve.models.layers.convs import ConvRelu
from deformserve.models.spec import CenterNetSpec


class CenterNetHead(nn.Module):
    def __init__(self, spec: CenterNetSpec, in_channels: int, stride: int, class_count: int) -> None:
        super().__init__()
        self.stride, self.class_count = stride, class_count
        self.max_detections, self.peak_kernel = spec.max_detections, spec.peak_kernel
        self.class_conv, self.size_conv, self.center_conv = (ConvRelu(in_channels, spec.width, 3) for _ in range(3))
        self.cls_score, self.size_pred, self.center_pred = (
            nn.Conv2d(spec.width, channels, 1) for channels in (class_count, 2, 2)
        )

    def forward(self, x: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        """Add the detections in `x` [N, C, H, W] to `outputs`, and return a sample [N, W] of the raw predictions."""
        logits, kernel = self.cls_score(self.class_conv(x)).float(), self.peak_kernel
        sizes, shifts = self.size_pred(self.size_conv(x)).float(), self.center_pred(self.center_conv(x)).float()
        is_peak = logits >= F.max_pool2d(logits, [kernel, kernel], [1, 1], [kernel // 2, kernel // 2])
        peak_scores = flatten_predictions(logits.sigmoid() * is_peak, self.class_count)
        scores, flat_indices = select_topk_padded(peak_scores.flatten(1), self.max_detections)
        cells = flat_indices // self.class_count
        boxes = take(flatten_predictions(torch.cat([compute_cell_grid(x) + shifts, sizes], 1), 4), cells)
        outputs["boxes"] = convert_to_corners(boxes[:, :, :2], boxes[:, :, 2:]) * self.stride
        outputs["scores"], outputs["labels"] = scores.clamp(min=0), flat_indices - cells * self.class_count
        outputs["counts"] = (scores > 0).sum(1)
        samples = [
            sample_raw_predictions(flatten_predictions(raw, raw.shape[1]), 127) for raw in [logits, sizes, shifts]
        ]
        return torch.cat(samples, 1)
