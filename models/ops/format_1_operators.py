"""Registers the operator that only the TorchScript in bundles of format 1 calls.

Its schema is stored in those files. Despite its name it is `pool_bins`, and not today's `deform_roi_pool`.
"""

from deformserve.models.ops.plugin import register_composite_operator
from deformserve.models.ops.roi_pool import pool_bins

register_composite_operator(
    "deform_roi_pool(Tensor features, Tensor bins, float spatial_scale, int samples) -> Tensor", pool_bins
)
