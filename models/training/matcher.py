"""Matches anchors or proposals with ground-truth boxes, and samples those that enter the loss."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deformserve.models.ops.non_max_suppression import compute_intersection_union
from deformserve.models.training.batches import CROWD_LABEL, GroundTruth


class SamplingResult(NamedTuple):
    indices: Tensor
    """[S], into one image's candidates. The first P are positive, and the rest are negative."""
    target_boxes: Tensor
    """[P, 4]."""
    target_labels: Tensor
    """[P]."""


def compute_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the IoU [...] of `boxes1` [..., 4] and `boxes2` [..., 4], which broadcast."""
    intersection, union = compute_intersection_union(boxes1, boxes2)
    return intersection / union.clamp(min=1e-9)


def is_in_crowd(candidates: Tensor, ground_truth: GroundTruth) -> Tensor:
    """Return a mask [M] of the `candidates` [M, 4] that have more than half of their area in one crowd box."""
    crowd_boxes = ground_truth.boxes[ground_truth.labels == CROWD_LABEL]
    intersection, _ = compute_intersection_union(candidates[:, None], crowd_boxes)
    return (intersection > (candidates[:, 2:] - candidates[:, :2]).prod(1, keepdim=True) / 2).any(1)


def _sample_indices(mask: Tensor, max_count: int) -> Tensor:
    indices = mask.nonzero()[:, 0]
    return indices[torch.randperm(len(indices), device=indices.device)[:max_count]]


def match_and_sample(
    candidates: Tensor,
    ground_truth: GroundTruth,
    negative_iou_threshold: float,
    positive_iou_threshold: float,
    max_samples: int,
    max_positives: int,
) -> SamplingResult:
    """Sample positives and negatives at random from `candidates` [M, 4].

    Args:
        negative_iou_threshold: a candidate whose highest IoU is below this is negative, unless it is in a crowd.
        positive_iou_threshold: a candidate whose highest IoU is at least this is positive. So are the candidates that
            have the highest nonzero IoU with each ground-truth box.
        max_samples: the limit on positives and negatives together.
    """
    is_instance = ground_truth.labels != CROWD_LABEL
    boxes, labels = ground_truth.boxes[is_instance], ground_truth.labels[is_instance]
    ious = compute_box_iou(candidates[:, None], boxes)
    # The padding defines the maximum for an image with no boxes.
    max_ious, matched_indices = F.pad(ious, (0, 1), value=-1).max(1)
    is_positive = (max_ious >= positive_iou_threshold) | ((ious == ious.amax(0)) & (ious > 0)).any(1)
    is_negative = ~is_positive & (max_ious < negative_iou_threshold) & ~is_in_crowd(candidates, ground_truth)
    positive_indices = _sample_indices(is_positive, max_positives)
    negative_indices = _sample_indices(is_negative, max_samples - len(positive_indices))
    target_indices = matched_indices[positive_indices]
    return SamplingResult(
        torch.cat([positive_indices, negative_indices]), boxes[target_indices], labels[target_indices]
    )
