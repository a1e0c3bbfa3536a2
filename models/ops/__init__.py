"""The operator plugins. Importing this package registers them as `torch.ops.deformserve.*`."""

from deformserve.models.ops import format_1_operators, level_mlps  # noqa: F401
from deformserve.models.ops.bins import place_bins
from deformserve.models.ops.conv_relu import conv2d_relu
from deformserve.models.ops.deform_attention import ms_deform_attn
from deformserve.models.ops.deform_conv import deform_conv2d
from deformserve.models.ops.non_max_suppression import nms
from deformserve.models.ops.pyramid import spatial_pyramid_pool
from deformserve.models.ops.roi_pool import (
    deform_ps_roi_pool,
    deform_roi_pool,
    multilevel_roi_align,
    pool_bins,
    pool_multilevel_bins,
)
from deformserve.models.ops.soft_suppression import soft_nms
from deformserve.models.ops.windows import map_windows, pool_windows

__all__ = [
    "conv2d_relu",
    "deform_conv2d",
    "deform_ps_roi_pool",
    "deform_roi_pool",
    "map_windows",
    "ms_deform_attn",
    "multilevel_roi_align",
    "nms",
    "place_bins",
    "pool_bins",
    "pool_multilevel_bins",
    "pool_windows",
    "soft_nms",
    "spatial_pyramid_pool",
]
