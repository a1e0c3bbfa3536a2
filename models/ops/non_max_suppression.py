"""Greedy non-maximum suppression with a fixed output size.

It processes the candidates in blocks, by descending score, and stops when the output is full. So its run time depends
on the output size, and hardly on the number of candidates.
"""

import torch
from torch import Tensor

from deformserve.models.ops.plugin import register_operator

_BLOCK_SIZE = 256


def nms(boxes: Tensor, scores: Tensor, groups: Tensor, overlap: float, keep: int) -> Tensor:
    """Suppress each box whose IoU with a kept, higher-scoring box of the same group is above `overlap`.

    Args:
        boxes: [N, M, 4] as x1, y1, x2, y2.
        scores: [N, M]. Minus infinity marks padding. Of equal scores, the lower index ranks higher.
        groups: [N, M] integers, such as classes or pyramid levels.
        overlap: the IoU threshold.
        keep: the maximum number of boxes to keep per image.

    Returns:
        int64 [N, keep]: the indices of the kept boxes by descending score, padded with -1.
    """
    kept_indices: Tensor = torch.ops.deformserve.nms(boxes.detach(), scores.detach(), groups, overlap, keep)
    return kept_indices


def _allocate_output(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int
) -> Tensor:
    if scores.dim() != 2 or boxes.shape != (*scores.shape, 4) or groups.shape != scores.shape:
        shapes = [tuple(tensor.shape) for tensor in (boxes, scores, groups)]
        raise ValueError(f"expected boxes [N, M, 4], scores [N, M] and groups [N, M], got {shapes}")
    return scores.new_full((scores.shape[0], max_detections), -1, dtype=torch.int64)


def _sort_candidates(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices [N, M] by descending score, and the number [N] of them that are not padding."""
    valid_mask = scores > -torch.inf
    return scores.where(valid_mask, -torch.inf).argsort(dim=1, descending=True, stable=True), valid_mask.sum(1)


def compute_intersection_union(boxes: Tensor, other_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the areas of intersection and of union of `boxes` and `other_boxes` [..., 4], with broadcasting."""
    left, top, right, bottom = boxes.unbind(-1)
    other_left, other_top, other_right, other_bottom = other_boxes.unbind(-1)
    width = (torch.minimum(right, other_right) - torch.maximum(left, other_left)).clamp(min=0)
    intersection = width * (torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)).clamp(min=0)
    union = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top) - intersection
    return intersection, union


def _select_boxes(boxes: Tensor, groups: Tensor, order: Tensor, iou_threshold: float, max_detections: int) -> Tensor:
    """Return the indices that NMS keeps of one image's `boxes` [M, 4], which it visits in `order`."""

    def compute_suppression_mask(suppressors: Tensor, candidates: Tensor) -> Tensor:
        intersection, union = compute_intersection_union(boxes[suppressors, None], boxes[candidates])
        return (intersection > iou_threshold * union) & (groups[suppressors, None] == groups[candidates])

    kept_indices = order[:0]
    for start in range(0, len(order), _BLOCK_SIZE):
        block = order[start : start + _BLOCK_SIZE]
        block = block[~compute_suppression_mask(kept_indices, block).any(0)]
        suppression_mask = compute_suppression_mask(block, block).triu(1)
        # Each iteration decides at least one more box, so the fixed point is the greedy result. Few are usually needed.
        keep_mask = ~suppression_mask.any(0)
        while not torch.equal(keep_mask, next_keep_mask := ~suppression_mask[keep_mask].any(0)):
            keep_mask = next_keep_mask
        if len(kept_indices := torch.cat([kept_indices, block[keep_mask]])) >= max_detections:
            break
    return kept_indices[:max_detections]


def _run_reference(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int) -> Tensor:
    output = _allocate_output(boxes, scores, groups, iou_threshold, max_detections)
    for batch_index, (order, candidate_count) in enumerate(zip(*_sort_candidates(scores), strict=True)):
        kept_indices = _select_boxes(
            boxes[batch_index].float(), groups[batch_index], order[:candidate_count], iou_threshold, max_detections
        )
        output[batch_index, : len(kept_indices)] = kept_indices
    return output


def _run_triton(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_detections: int) -> Tensor:
    from deformserve.models.ops import non_max_suppression_triton

    output = _allocate_output(boxes, scores, groups, iou_threshold, max_detections)
    non_max_suppression_triton.select_boxes(boxes, groups, *_sort_candidates(scores), iou_threshold, output)
    return output


register_operator(
    "nms(Tensor boxes, Tensor scores, Tensor groups, float overlap, int keep) -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
