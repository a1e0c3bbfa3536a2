# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Non-maximum suppression's Triton kernel: one program for each image."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK_SIZE = 64
# An image has one program, so it may occupy a whole multiprocessor. With four warps a tile does not fit in registers.
_NUM_WARPS = 16


@triton.jit
def _load_corners(boxes, index):
    pointers = boxes + index * 4
    return tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2), tl.load(pointers + 3)


@triton.jit
def _compute_suppression_mask(boxes, groups, suppressors, candidates, iou_threshold):
    """Return int32 [suppressors, candidates]: 1 where the first box, if kept, suppresses the second."""
    left, top, right, bottom = _load_corners(boxes, suppressors[:, None])
    other_left, other_top, other_right, other_bottom = _load_corners(boxes, candidates[None, :])
    width = tl.maximum(tl.minimum(right, other_right) - tl.maximum(left, other_left), 0.0)
    intersection = width * tl.maximum(tl.minimum(bottom, other_bottom) - tl.maximum(top, other_top), 0.0)
    union = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top) - intersection
    is_same_group = tl.load(groups + suppressors)[:, None] == tl.load(groups + candidates)[None, :]
    return ((intersection > iou_threshold * union) & is_same_group).to(tl.int32)


@triton.jit(do_not_specialize=["box_count", "max_detections"])
def _nms_kernel(
    output, boxes, groups, order, candidate_counts, box_count, max_detections, iou_threshold, BLOCK_SIZE: tl.constexpr
):
    batch_index = tl.program_id(0).to(tl.int64)
    output, boxes, groups = (
        output + batch_index * max_detections,
        boxes + batch_index * box_count * 4,
        groups + batch_index * box_count,
    )
    candidate_count = tl.load(candidate_counts + batch_index).to(tl.int32)
    lane = tl.arange(0, BLOCK_SIZE)
    start = candidate_count * 0
    kept_count = candidate_count * 0
    while (start < candidate_count) & (kept_count < max_detections):
        # Lanes past the end repeat the last box, so that no load needs a mask.
        block = tl.load(order + batch_index * box_count + tl.minimum(start + lane, candidate_count - 1))
        valid_mask = (start + lane < candidate_count).to(tl.int32)
        kept_start = kept_count * 0
        while kept_start < kept_count:
            suppressors = tl.load(output + tl.minimum(kept_start + lane, kept_count - 1), volatile=True)
            valid_mask *= 1 - tl.max(_compute_suppression_mask(boxes, groups, suppressors, block, iou_threshold), 0)
            kept_start += BLOCK_SIZE
        suppression_mask = _compute_suppression_mask(boxes, groups, block, block, iou_threshold) * (
            lane[:, None] < lane[None, :]
        ).to(tl.int32)
        keep_mask = valid_mask
        has_changed = tl.max(valid_mask)
        while has_changed > 0:
            next_keep_mask = valid_mask * (1 - tl.max(suppression_mask * keep_mask[:, None], 0))
            has_changed = tl.max(next_keep_mask ^ keep_mask)
            keep_mask = next_keep_mask
        rank = kept_count + tl.cumsum(keep_mask, 0) - 1
        tl.store(output + rank, block, mask=(keep_mask > 0) & (rank < max_detections))
        kept_count += tl.sum(keep_mask)
        start += BLOCK_SIZE
        # The next block reads what other threads have just stored.
        tl.debug_barrier()


def select_boxes(
    boxes: Tensor, groups: Tensor, order: Tensor, candidate_counts: Tensor, iou_threshold: float, output: Tensor
) -> None:
    """Write the indices that NMS keeps to the start of each row of `output` [N, max_detections].

    Args:
        boxes: [N, M, 4].
        groups: [N, M].
        order: [N, M] indices by descending score.
        candidate_counts: [N], how many of each row of `order` are not padding.
    """
    _nms_kernel[(len(output),)](
        output, boxes.float().contiguous(), groups.contiguous(), order.contiguous(), candidate_counts,
        order.shape[1], output.shape[1], iou_threshold, _BLOCK_SIZE, num_warps=_NUM_WARPS,
    )  # fmt: skip
