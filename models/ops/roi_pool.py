"""Every variant of RoI pooling (Dai et al. 2016, 2017; He et al. 2017; Zhu et al. 2019).

The variants differ only in the position of their bins, and in the feature map and channels that a bin reads. So one
operator, `pool_levels`, implements them all.
"""

import torch
from torch import Tensor

from deformserve.models.ops.bin_means import compute_bin_means
from deformserve.models.ops.bins import (
    adjust_rois,
    assign_pyramid_levels,
    compute_group_bins,
    compute_level_scales,
    compute_roi_bins,
)
from deformserve.models.ops.plugin import register_operator


def pool_multilevel_bins(
    feature_maps: list[Tensor],
    bins: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling_ratio: int,
    is_dcn_v1: bool = False,
    groups: int = 0,
) -> Tensor:
    """Average the bilinear samples in each bin.

    Args:
        feature_maps: [N, C, H, W] for each level; channels last is the fastest layout.
        bins: [N, R, rows, columns, 4] as x1, y1, x2, y2, in pixels.
        levels: [N, R], the index of the feature map that each RoI reads. It may be None for one feature map.
        scales: cells per pixel, for each level.
        sampling_ratio: samples per bin side. 0 means one for each cell that the side spans.
        is_dcn_v1: whether to use the sampling convention of DCN v1 (Dai et al.), which starts at the bin's corner,
            clamps samples up to half a cell out of bounds, and excludes the others from the mean. RoIAlign centers
            its samples, clamps those up to one cell out of bounds, and counts the others as zero.
        groups: if above 0, pooling is position-sensitive. The channels are [rows, columns, groups, D], and a bin of
            RoI r reads those of its own row and column, and of group `r % groups`.

    Returns:
        [N * R, C or D, rows, columns], channels last.
    """
    pooled: Tensor = torch.ops.deformserve.pool_levels(
        feature_maps, bins, levels, scales, sampling_ratio, is_dcn_v1, groups
    )
    return pooled


def pool_bins(features: Tensor, bins: Tensor, spatial_scale: float, samples: int) -> Tensor:
    """Average the bilinear samples in each bin, in RoIAlign's convention.

    Args:
        features: [N, C, H, W].
        bins: [N, R, rows, columns, 4] as x1, y1, x2, y2 in pixels, as `place_bins` returns them.
        spatial_scale: cells per pixel.
        samples: samples per bin side. 0 means one for each cell that the side spans.

    Returns:
        [N * R, C, rows, columns], channels last.
    """
    return pool_multilevel_bins([features], bins, None, [spatial_scale], samples)


def deform_roi_pool(
    features: Tensor,
    boxes: Tensor,
    offsets: Tensor | None,
    size: int,
    spatial_scale: float = 1.0,
    samples: int = 2,
    gamma: float = 0.1,
    mask: Tensor | None = None,
    convention: str = "aligned",
) -> Tensor:
    """Pool each box into `size` x `size` bins, each shifted by `gamma * offset * (box width, box height)`.

    Args:
        features: [N, C, H, W].
        boxes: [N, R, 4] as x1, y1, x2, y2 in pixels.
        offsets: [N, R, size, size, 2] as (dx, dy), or None for RoIAlign.
        spatial_scale: cells per pixel.
        samples: samples per bin side. 0 means one for each cell that the side spans.
        mask: [N, R, size, size], the modulation of each bin.
        convention: `aligned` or `unaligned` as in RoIAlign, or `authors` as in DCN v1's code.

    Returns:
        [N * R, C, size, size].
    """
    scales = torch.full_like(boxes[:, :, :1], spatial_scale)
    bins = compute_roi_bins(adjust_rois(boxes, scales, convention), offsets, scales, size, samples, gamma)
    pooled = pool_multilevel_bins([features], bins, None, [spatial_scale], samples, convention == "authors")
    return pooled if mask is None else pooled * mask.flatten(0, 1)[:, None]


def deform_ps_roi_pool(
    features: Tensor,
    boxes: Tensor,
    offsets: Tensor | None,
    size: int,
    spatial_scale: float = 1.0,
    samples: int = 4,
    gamma: float = 0.1,
    convention: str = "authors",
) -> Tensor:
    """Apply deformable position-sensitive RoI pooling. The other arguments are those of `deform_roi_pool`.

    Args:
        features: [N, size * size * D, H, W].
        offsets: [N, R, groups, size, size, 2] as (dx, dy), or None. Group g shifts the bins of the g-th range of
            D / groups channels.

    Returns:
        [N * R, D, size, size].
    """
    bins = compute_group_bins(boxes, offsets, spatial_scale, size, samples, gamma, convention)
    return pool_group_bins(features, bins, spatial_scale, samples, convention == "authors")


def pool_group_bins(
    features: Tensor, bins: Tensor, spatial_scale: float, sampling_ratio: int, is_dcn_v1: bool
) -> Tensor:
    """Apply position-sensitive pooling to `bins` [N, R, groups, rows, columns, 4] in pixels.

    Returns:
        [N * R, D, rows, columns], for `features` [N, rows * columns * D, H, W].
    """
    _, _, groups, rows, columns, _ = bins.shape
    pooled = pool_multilevel_bins(
        [features], bins.flatten(1, 2), None, [spatial_scale], sampling_ratio, is_dcn_v1, groups
    )
    return pooled.reshape(-1, features.shape[1] // (rows * columns), rows, columns)


def multilevel_roi_align(
    maps: list[Tensor], boxes: Tensor, scales: list[float], size: int, samples: int = 0, finest: float = 56.0
) -> Tensor:
    """Apply RoIAlign to each box, on the feature pyramid level that its area selects.

    Args:
        maps: [N, C, H, W] for each level, finest first.
        boxes: [N, R, 4] as x1, y1, x2, y2 in pixels.
        scales: cells per pixel, for each level. Each must be half of the previous one.
        samples: samples per bin side. 0 means one for each cell that the side spans.
        finest: a box uses the next level each time that the square root of its area doubles this, in pixels.

    Returns:
        [N * R, C, size, size].
    """
    levels = assign_pyramid_levels(boxes, finest, len(maps))
    bins = compute_roi_bins(boxes, None, compute_level_scales(levels, scales[0]), size, samples, 0.0)
    return pool_multilevel_bins(maps, bins, levels, scales, samples)


def _allocate_output(
    feature_maps: list[Tensor],
    bins: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling_ratio: int,
    is_dcn_v1: bool,
    groups: int,
) -> Tensor:
    """Validate the arguments, which the kernels do not check, and return an uninitialized output."""
    level_count = len(feature_maps)
    if not level_count or bins.dim() != 5 or bins.shape[4] != 4:
        raise ValueError(
            "expected at least one feature map and bins [N, R, rows, columns, 4],"
            f" got {level_count} feature maps and bins {tuple(bins.shape)}"
        )
    batch_size, roi_count, rows, columns, _ = bins.shape
    if any(
        features.dim() != 4 or features.shape[:2] != (batch_size, feature_maps[0].shape[1]) for features in feature_maps
    ):
        shapes = [tuple(features.shape) for features in feature_maps]
        raise ValueError(f"feature maps must have shapes [{batch_size}, C, H, W] with the same C, got {shapes}")
    if len(scales) != level_count or (level_count > 1 if levels is None else levels.shape != (batch_size, roi_count)):
        raise ValueError(
            f"{level_count} feature maps require {level_count} scales and levels [{batch_size}, {roi_count}],"
            f" got {len(scales)} scales and levels {None if levels is None else tuple(levels.shape)}"
        )
    if sampling_ratio < 0 or (is_dcn_v1 and not sampling_ratio):
        raise ValueError(f"samples must be positive, or 0 in RoIAlign's convention, got {sampling_ratio}")
    channel_count, channel_group_count = feature_maps[0].shape[1], rows * columns * groups if groups else 1
    if groups < 0:
        raise ValueError(f"groups must not be negative, got {groups}")
    if channel_count % channel_group_count or roi_count % max(groups, 1):
        raise ValueError(
            f"channel_count ({channel_count}) must be divisible by rows * columns * groups ({channel_group_count}),"
            f" and roi_count ({roi_count}) by groups ({groups})"
        )
    output_channels = channel_count // channel_group_count
    return feature_maps[0].new_empty(batch_size * roi_count, rows, columns, output_channels).permute(0, 3, 1, 2)


def _run_reference(
    feature_maps: list[Tensor],
    bins: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling_ratio: int,
    is_dcn_v1: bool,
    groups: int,
) -> Tensor:
    output = _allocate_output(feature_maps, bins, levels, scales, sampling_ratio, is_dcn_v1, groups).permute(0, 2, 3, 1)
    batch_size, roi_count, rows, columns, _ = bins.shape
    batch_indices = torch.arange(batch_size, device=bins.device)[:, None, None].expand(
        batch_size, roi_count, rows * columns
    )
    channel_groups = torch.zeros_like(batch_indices)
    if groups:
        bin_indices = torch.arange(rows * columns, device=bins.device)
        channel_groups += bin_indices * groups + torch.arange(roi_count, device=bins.device)[:, None] % groups
    bins = bins.flatten(2, 3)

    def pool_level(level: int, roi_mask: Tensor | slice) -> Tensor:
        means = compute_bin_means(
            feature_maps[level],
            output.shape[3],
            bins[roi_mask].reshape(-1, 4),
            batch_indices[roi_mask].flatten(),
            channel_groups[roi_mask].flatten(),
            scales[level],
            sampling_ratio,
            is_dcn_v1,
        )
        return means.view(-1, *output.shape[1:])

    if levels is None:
        return pool_level(0, slice(None)).permute(0, 3, 1, 2)
    for level in range(len(feature_maps)):
        roi_mask = levels.clamp(0, len(feature_maps) - 1) == level
        output[roi_mask.flatten()] = pool_level(level, roi_mask)
    return output.permute(0, 3, 1, 2)


def _run_triton(
    feature_maps: list[Tensor],
    bins: Tensor,
    levels: Tensor | None,
    scales: list[float],
    sampling_ratio: int,
    is_dcn_v1: bool,
    groups: int,
) -> Tensor:
    from deformserve.models.ops import roi_pool_triton

    output = _allocate_output(feature_maps, bins, levels, scales, sampling_ratio, is_dcn_v1, groups)
    roi_pool_triton.pool_rois(feature_maps, bins, levels, scales, sampling_ratio, is_dcn_v1, groups, output)
    return output


register_operator(
    "pool_levels(Tensor[] maps, Tensor bins, Tensor? levels, float[] scales, int samples, bool authors, int groups)"
    " -> Tensor",
    run_reference=_run_reference,
    run_cuda=_run_triton,
    allocate_output=_allocate_output,
)
