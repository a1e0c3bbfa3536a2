"""Soft NMS (Bodla et al. 2017), which lowers the score of an overlapping box instead of removing it."""

import torch
from torch import Tensor

from deformserve.models.ops.non_max_suppression import compute_intersection_union
from deformserve.models.ops.plugin import register_operator

MIN_UNION_AREA = 1e-12
"""Two empty boxes then have an IoU of 0."""


def soft_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int, method: str, sigma: float
) -> Tensor:
    """Select the highest-scoring box `max_detections` times, and each time lower the other scores of its group.

    Args:
        boxes: [N, M, 4] as x1, y1, x2, y2.
        scores: fp32 [N, M]. A negative score marks padding.
        groups: [N, M] integers, such as classes.
        method: the factor of a score. From an IoU of `iou_threshold`, it is 0 for "naive" and 1 - IoU for "linear".
            For "gaussian" it is exp(-IoU² / `sigma`) at any IoU.

    Returns:
        [N, M]: the score that each box had when it was selected, and -1 for the other boxes.
    """
    selected_scores: Tensor = torch.ops.deformserve.soft_nms(
        boxes.detach(), scores.detach(), groups, iou_threshold, max_detections, method, sigma
    )
    return selected_scores


def _allocate_output(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int, method: str, sigma: float
) -> Tensor:
    if method not in ("naive", "linear", "gaussian"):
        raise ValueError(f"method is {method!r}, expected 'naive', 'linear' or 'gaussian'")
    return scores.new_full(scores.shape, -1)


def _run_reference(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int, method: str, sigma: float
) -> Tensor:
    output = _allocate_output(boxes, scores, groups, iou_threshold, max_detections, method, sigma)
    scores = scores.where(scores >= 0, -1)
    for _ in range(max_detections):
        top_scores, indices = scores.max(1, keepdim=True)
        output.scatter_reduce_(1, indices, top_scores, "amax")
        intersection, union = compute_intersection_union(boxes.gather(1, indices[:, :, None].expand(-1, -1, 4)), boxes)
        iou = intersection / union.clamp(min=MIN_UNION_AREA)
        if method == "gaussian":
            factors = (iou * iou / -sigma).exp()
        else:
            factors = 1 - (iou >= iou_threshold) * (iou if method == "linear" else 1)
        is_affected = (groups == groups.gather(1, indices)) & (scores >= 0)
        scores = torch.where(is_affected, scores * factors, scores).scatter_(1, indices, -1)
    return output


# The reference has no host synchronization, so a CUDA graph replays its kernels with no launch overhead.
register_operator(
    "soft_nms(Tensor boxes, Tensor scores, Tensor groups, float iou_threshold, int max_detections, str method,"
    " float sigma) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_reference,
    allocate_output=_allocate_output,
)
