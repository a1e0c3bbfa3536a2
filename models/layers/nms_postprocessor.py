"""Size and score filters, then NMS, with a fixed output shape."""

import math

import torch
from torch import Tensor, nn

from deformserve.models.boxes import select_topk_padded, take
from deformserve.models.ops import nms, soft_nms
from deformserve.models.spec import NmsSpec, SoftNmsSpec


class NmsPostprocessor(nn.Module):
    def __init__(self, spec: NmsSpec) -> None:
        super().__init__()
        self.max_detections, self.iou_threshold = spec.max_detections, float(spec.iou_threshold)
        self.score_threshold = float(spec.score_threshold)
        self.min_box_size = -1.0 if spec.min_box_size is None else float(spec.min_box_size)
        soft = spec.soft or SoftNmsSpec()
        self.is_soft, self.soft_method = spec.soft is not None, soft.method
        self.soft_sigma, self.soft_min_score = float(soft.sigma), float(soft.min_score)

    def mask_small_boxes(self, boxes: Tensor, scores: Tensor) -> Tensor:
        if self.min_box_size >= 0:
            sizes = boxes[:, :, 2:] - boxes[:, :, :2]
            scores = scores.masked_fill(torch.minimum(sizes[:, :, 0], sizes[:, :, 1]) <= self.min_box_size, -math.inf)
        return scores

    def forward(self, boxes: Tensor, scores: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Apply NMS within each of `groups` [N, M] to `boxes` [N, M, 4], ranked by `scores` [N, M].

        Returns:
            The kept indices [N, max_detections] by descending score, and the mask of those that are valid.
        """
        indices = nms(boxes, self.mask_small_boxes(boxes, scores), groups, self.iou_threshold, self.max_detections)
        return indices.clamp(min=0), indices >= 0

    def select_detections(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, confidence: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Select detections from M candidates by class-wise NMS.

        A candidate under the threshold ranks below all others, so it suppresses none of them. It is returned past
        the count, so that the parity check has values to compare in an image with no detections.

        Args:
            boxes: [N, M, 4].
            scores: [N, M].
            labels: [N, M].
            confidence: [N, M], which is compared with `score_threshold`.

        Returns:
            The outputs boxes, scores, labels and counts, and the indices [N, max_detections] of their candidates.
        """
        is_confident = confidence > self.score_threshold
        ranks = torch.where(is_confident, scores, scores * 1e-20)
        if self.is_soft:
            decayed_scores = soft_nms(
                boxes, self.mask_small_boxes(boxes, ranks), labels,
                self.iou_threshold, self.max_detections, self.soft_method, self.soft_sigma,
            )  # fmt: skip
            top_scores, indices = select_topk_padded(decayed_scores, self.max_detections)
            valid_mask, scores = top_scores >= 0, torch.where(is_confident, decayed_scores, scores)
            is_confident = is_confident & (scores >= self.soft_min_score)
        else:
            indices, valid_mask = self.forward(boxes, ranks, labels)
        detections = {
            "counts": (valid_mask & take(is_confident, indices)).sum(1),
            "boxes": take(boxes, indices),
            "scores": take(scores, indices).masked_fill(~valid_mask, 0.0),
            "labels": take(labels, indices),
        }
        return detections, indices
