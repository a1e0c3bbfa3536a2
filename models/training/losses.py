"""The training loss of each architecture."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from deformserve.models.boxes import convert_to_corners
from deformserve.models.dense_heads.rpn import RpnHead, RpnPredictions
from deformserve.models.detector import Detector
from deformserve.models.detectors.refined_detr import RefinedDetr
from deformserve.models.detectors.two_stage import TwoStageDetector
from deformserve.models.ops.non_max_suppression import compute_intersection_union
from deformserve.models.roi_heads.cascade import CascadeRoIHead
from deformserve.models.training.batches import CROWD_LABEL, GroundTruth, Sample, collate_samples
from deformserve.models.training.matcher import compute_box_iou, is_in_crowd, match_and_sample

_ANCHORS_PER_IMAGE = 256
_ROIS_PER_IMAGE = 64


def _compute_rpn_loss(rpn: RpnHead, predictions: list[RpnPredictions], ground_truths: list[GroundTruth]) -> Tensor:
    anchors = torch.cat([level.anchors for level in predictions])
    logits = torch.cat([level.logits for level in predictions], 1)
    deltas = torch.cat([level.deltas for level in predictions], 1)
    loss = logits.new_zeros(())
    for image_logits, image_deltas, ground_truth in zip(logits[:, :, 0], deltas, ground_truths, strict=True):
        indices, target_boxes, _ = match_and_sample(
            anchors, ground_truth, 0.3, 0.7, _ANCHORS_PER_IMAGE, _ANCHORS_PER_IMAGE // 2
        )
        positive_indices = indices[: len(target_boxes)]
        target_objectness = (torch.arange(len(indices), device=indices.device) < len(target_boxes)).float()
        loss += F.binary_cross_entropy_with_logits(image_logits[indices], target_objectness, reduction="sum")
        target_deltas = rpn.box_coder.encode(anchors[positive_indices], target_boxes)
        loss += F.smooth_l1_loss(image_deltas[positive_indices], target_deltas, reduction="sum", beta=1 / 9)
    return loss / (_ANCHORS_PER_IMAGE * len(ground_truths))


def _compute_roi_head_loss(
    roi_head: CascadeRoIHead,
    feature_maps: list[Tensor],
    proposals: Tensor,
    valid_mask: Tensor,
    ground_truths: list[GroundTruth],
) -> Tensor:
    (stage,) = roi_head.list_stages()
    sampling_results, rois = [], []
    for image_proposals, image_valid_mask, ground_truth in zip(proposals, valid_mask, ground_truths, strict=True):
        # Ground-truth boxes provide positives while the RPN is still untrained.
        instance_boxes = ground_truth.boxes[ground_truth.labels != CROWD_LABEL]
        candidates = torch.cat([image_proposals[image_valid_mask], instance_boxes])
        candidates = roi_head.snap_to_feature_grid(feature_maps, candidates[None])[0]
        sampling_result = match_and_sample(candidates, ground_truth, 0.5, 0.5, _ROIS_PER_IMAGE, _ROIS_PER_IMAGE // 4)
        sampling_results.append(sampling_result)
        rois.append(candidates[sampling_result.indices])
    logits, deltas, _ = stage(feature_maps, pad_sequence(rois, batch_first=True))
    loss: Tensor = logits.new_zeros(())
    for image_logits, image_deltas, image_rois, (indices, target_boxes, target_labels) in zip(
        logits, deltas, rois, sampling_results, strict=True
    ):
        positive_count = len(target_labels)
        target_classes = F.pad(target_labels, (0, len(indices) - positive_count), value=roi_head.class_count)
        loss += F.cross_entropy(image_logits[: len(indices)], target_classes, reduction="sum")
        # A class-agnostic head has one set of deltas.
        class_indices = target_labels.clamp(max=deltas.shape[2] - 1)
        positive_deltas = image_deltas[torch.arange(positive_count, device=target_labels.device), class_indices]
        target_deltas = stage.box_coder.encode(image_rois[:positive_count], target_boxes)
        loss += F.smooth_l1_loss(positive_deltas, target_deltas, reduction="sum")
    return loss / (_ROIS_PER_IMAGE * len(ground_truths))


def compute_two_stage_loss(detector: Detector, samples: Sequence[Sample]) -> Tensor:
    """Return the scalar sum of the RPN and RoI head losses.

    This is Faster R-CNN's approximate joint training: no gradient flows through the proposals' coordinates.
    """
    assert isinstance(detector, TwoStageDetector)
    rpn, device = detector.proposal_generator, detector.backbone.stem.weight.device
    pixels, sizes, ground_truths = collate_samples(samples, detector.spec.input, device)
    feature_maps, image_bounds = detector.extract_features(pixels, sizes, {})
    rpn_maps, roi_maps = detector.neck(feature_maps)
    rpn_predictions = rpn.predict_objectness_and_deltas(rpn_maps)
    with torch.no_grad():
        proposals, valid_mask = rpn.select_proposals(rpn_predictions, image_bounds)
    rpn_loss = _compute_rpn_loss(rpn, rpn_predictions, ground_truths)
    return rpn_loss + _compute_roi_head_loss(detector.roi_head, roi_maps, proposals, valid_mask, ground_truths)


def _compute_generalized_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    intersection, union = compute_intersection_union(boxes1, boxes2)
    enclosing_sizes = torch.maximum(boxes1[:, 2:], boxes2[:, 2:]) - torch.minimum(boxes1[:, :2], boxes2[:, :2])
    enclosing_area = enclosing_sizes.prod(1)
    return intersection / union - (enclosing_area - union) / enclosing_area


def compute_refinement_loss(detector: Detector, samples: Sequence[Sample], annotated_labels: Collection[int]) -> Tensor:
    """Return the default head's scalar loss: 3 x the GIoU loss, plus cross-entropy on the predicted IoU.

    Args:
        annotated_labels: the classes that the dataset annotates. Proposals of other classes are excluded.
    """
    assert isinstance(detector, RefinedDetr)
    device = detector.backbone.stem.weight.device
    loss, proposal_count = torch.zeros((), device=device), 0.0
    # Images run one at a time, because DETR would attend to the padding of a batch.
    for sample in samples:
        pixels, sizes, (ground_truth,) = collate_samples([sample], detector.spec.input, device)
        feature_maps, image_bounds = detector.extract_features(pixels, sizes, {})
        normalized_boxes, probabilities, queries, memory = detector.proposal_generator(feature_maps[3])
        scores, labels = probabilities.max(2)
        # Proposals are center x, center y, width, height. Jitter adds localization error for the head to correct.
        proposals = normalized_boxes * image_bounds
        proposals = proposals + 0.03 * torch.randn_like(normalized_boxes) * proposals[:, :, [2, 3, 2, 3]]
        box_deltas, iou_logits, _, _ = detector.roi_head.predict_deltas_and_iou(
            detector.neck(feature_maps, memory, {}), proposals, scores, queries
        )
        boxes = convert_to_corners(proposals[:, :, :2], proposals[:, :, 2:])[0]
        ious = compute_box_iou(boxes[:, None], ground_truth.boxes) * (labels[0, :, None] == ground_truth.labels)
        max_ious, matched_indices = F.pad(ious, (0, 1)).max(1)
        loss_mask = (scores[0] > 0.05) & torch.isin(labels[0], labels.new_tensor(list(annotated_labels)))
        is_positive = loss_mask & (max_ious > 0.3)
        loss_mask &= is_positive | ~is_in_crowd(boxes, ground_truth)
        refined_boxes = (boxes + box_deltas[0])[is_positive]
        target_boxes = ground_truth.boxes[matched_indices[is_positive]]
        target_ious = max_ious.masked_scatter(is_positive, compute_box_iou(refined_boxes.detach(), target_boxes))
        loss = loss + 3 * (1 - _compute_generalized_iou(refined_boxes, target_boxes)).sum()
        loss = loss + F.binary_cross_entropy_with_logits(
            iou_logits[0, loss_mask], target_ious[loss_mask], reduction="sum"
        )
        proposal_count += float(loss_mask.sum())
    return loss / max(proposal_count, 1)
