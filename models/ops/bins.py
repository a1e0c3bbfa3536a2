"""Computes the bins that RoI pooling reads. It is a separate step, so that a model can report the bins that it pooled.

Boxes, RoIs and bins are x1, y1, x2, y2 in pixels.
"""

import torch
from torch import Tensor


def assign_pyramid_levels(boxes: Tensor, finest_scale: float, level_count: int) -> Tensor:
    """Return the feature pyramid level [N, R] of each of `boxes` [N, R, 4] (Lin et al. 2017).

    A box uses the next level each time that the square root of its area doubles `finest_scale`, in pixels.
    """
    if level_count == 1:
        return torch.zeros_like(boxes[:, :, 0], dtype=torch.int64)
    box_sizes = boxes[:, :, 2:] - boxes[:, :, :2]
    size_ratios = (box_sizes[:, :, :1] * box_sizes[:, :, 1:]).sqrt() / finest_scale + 1e-6
    return (size_ratios >= 2.0 ** torch.arange(1, level_count, device=boxes.device)).sum(2)


def compute_level_scales(levels: Tensor, first_level_scale: float) -> Tensor:
    """Return the spatial scales [N, R, 1] of `levels` [N, R], in cells per pixel. Each level halves the scale."""
    return first_level_scale / 2.0 ** levels[:, :, None].float()


def adjust_rois(boxes: Tensor, scales: Tensor, convention: str) -> Tensor:
    """Return the RoIs that `convention` pools for `boxes` [N, R, 4], at `scales` [N, R, 1] cells per pixel."""
    if convention == "aligned":
        return boxes
    if convention == "authors":
        rounded = (boxes + 0.5).floor()
        start, box_sizes, min_cells = rounded[:, :, :2], rounded[:, :, 2:] + 1 - rounded[:, :, :2], 0.1
    elif convention == "unaligned":
        start, box_sizes, min_cells = boxes[:, :, :2] + 0.5 / scales, boxes[:, :, 2:] - boxes[:, :, :2], 1.0
    else:
        raise ValueError(f"convention must be aligned, unaligned or authors, got {convention}")
    return torch.cat([start, start + torch.maximum(box_sizes, min_cells / scales)], 2)


def place_bins(boxes: Tensor, offsets: Tensor | None, size: int, gamma: float = 0.1) -> Tensor:
    """Divide each box into `size` x `size` bins, and shift each bin by `gamma * offset * (box width, box height)`.

    Args:
        boxes: [N, R, 4].
        offsets: [N, R, size, size, 2] as (dx, dy), or None for the regular grid.

    Returns:
        [N, R, size, size, 4], in row-major order.
    """
    # The bins are on the last axis, because ONNX runtimes broadcast slowly over a short one.
    origins = boxes[:, :, :2, None]
    box_sizes = boxes[:, :, 2:, None] - origins
    steps = torch.arange(size, device=boxes.device, dtype=boxes.dtype) / size
    fractions = torch.stack([steps[None, :].expand(size, size), steps[:, None].expand(size, size)]).flatten(1)
    if offsets is not None:
        fractions = fractions + gamma * offsets.to(boxes.dtype).flatten(2, 3).transpose(2, 3)
    top_left = origins + box_sizes * fractions
    bins = torch.cat([top_left, top_left + box_sizes / size], 2).transpose(2, 3).contiguous()
    return torch.unflatten(bins, 2, (size, size))


def _stabilize_bin_sizes(bins: Tensor, rois: Tensor, scales: Tensor) -> Tensor:
    """Keep the size of `bins` at least 0.0002 cells from an integer, for pooling with `ceil(size)` samples per side.

    A RoI that is clipped to the image often has bins of an integer size, and rounding error in their corners would
    then add a sample to some of them.
    """
    sizes_in_cells = (rois[:, :, 2:] - rois[:, :, :2]) * scales / bins.shape[2]
    # A runtime may multiply by the reciprocal of the bin count, which can round an integer size up.
    sample_counts = (sizes_in_cells.detach() - 1e-5).ceil()
    bin_sizes = torch.minimum(torch.maximum(sizes_in_cells, sample_counts - 0.9998), sample_counts - 0.0002) / scales
    top_left = bins[:, :, :, :, :2]
    return torch.cat([top_left, top_left + bin_sizes[:, :, None, None]], 4)


def compute_roi_bins(
    rois: Tensor, offsets: Tensor | None, scales: Tensor, size: int, sampling_ratio: int, gamma: float
) -> Tensor:
    """Return the bins of `place_bins`, with stabilized sizes if `sampling_ratio` is 0.

    Args:
        rois: [N, R, 4], from `adjust_rois`.
        scales: [N, R, 1], in cells per pixel.
    """
    bins = place_bins(rois, offsets, size, gamma)
    return _stabilize_bin_sizes(bins, rois, scales) if sampling_ratio == 0 else bins


def compute_group_bins(
    boxes: Tensor, offsets: Tensor | None, scale: float, size: int, sampling_ratio: int, gamma: float, convention: str
) -> Tensor:
    """Compute separate bins for each group of channels, for position-sensitive pooling.

    Args:
        boxes: [N, R, 4].
        offsets: [N, R, groups, size, size, 2] as (dx, dy), or None for one group on the regular grid.
        scale: cells per pixel.

    Returns:
        [N, R, groups, size, size, 4].
    """
    groups = 1 if offsets is None else offsets.shape[2]
    boxes = boxes[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2)
    flat_offsets = None if offsets is None else offsets.flatten(1, 2)
    scales = torch.full_like(boxes[:, :, :1], scale)
    bins = compute_roi_bins(adjust_rois(boxes, scales, convention), flat_offsets, scales, size, sampling_ratio, gamma)
    return torch.unflatten(bins, 1, (-1, groups))
