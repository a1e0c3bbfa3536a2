"""Bilinear sampling in torch operators: a sample is the weighted sum of four rows of a channels-last table."""

import torch
from torch import Tensor
from torch.nn import functional as F


def get_coordinate_dtype(features: Tensor) -> torch.dtype:
    """Return the dtype for coordinates in `features`: at least fp32, as fp16 is too coarse for a large feature map."""
    return torch.promote_types(features.dtype, torch.float32)


class BilinearTable:
    """Features [N, C, H, W] as one row per cell and group, padded with zeros so that no read needs a bounds check."""

    def __init__(self, features: Tensor, groups: int = 1) -> None:
        batch_size, channel_count, self._height, self._width = features.shape
        # Coordinates are clamped to [-1, size], and a sample also reads the next cell.
        padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 2, 1, 2))
        self._table = padded.reshape(-1, channel_count // groups)
        self._column_stride, self._row_stride = groups, groups * (self._width + 3)
        index_dtype = torch.int32 if len(self._table) < 2**31 else torch.int64
        image_starts = torch.arange(batch_size, device=features.device, dtype=index_dtype) * (
            self._row_stride * (self._height + 3)
        )
        group_starts = (
            torch.arange(groups, device=features.device, dtype=index_dtype) + self._row_stride + self._column_stride
        )
        self._origins = image_starts[:, None, None] + group_starts

    def locate_samples(self, y: Tensor, x: Tensor, modulation: Tensor | None) -> tuple[Tensor, Tensor]:
        """Find the four neighbors of each sample.

        Args:
            y, x: [N, points, groups] or [N, points, groups, samples], in cells.
            modulation: a factor for each sample, of the same shape.

        Returns:
            Table indices and interpolation weights, both of that shape with a last axis of 4.
        """
        y, x = y.clamp(-1, self._height), x.clamp(-1, self._width)
        top, left = y.detach().floor(), x.detach().floor()
        bottom_weight, right_weight = y - top, x - left
        top_weight = 1 - bottom_weight
        if modulation is not None:
            top_weight, bottom_weight = top_weight * modulation, bottom_weight * modulation
        top_right, bottom_right = top_weight * right_weight, bottom_weight * right_weight
        weights = torch.stack([top_weight - top_right, top_right, bottom_weight - bottom_right, bottom_right], -1)
        # A NaN coordinate must give a NaN sample through its weights, and never an out-of-bounds index.
        origins = self._origins if y.dim() == 3 else self._origins[..., None]
        first_index = origins.add(top.nan_to_num_().to(origins.dtype), alpha=self._row_stride)
        first_index.add_(left.nan_to_num_().to(first_index.dtype), alpha=self._column_stride)
        indices = torch.stack(
            [
                first_index,
                first_index + self._column_stride,
                first_index + self._row_stride,
                first_index + (self._row_stride + self._column_stride),
            ],
            -1,
        )
        return indices, weights.to(self._table.dtype)

    def read_samples(self, indices: Tensor, weights: Tensor, samples_per_sum: int = 1) -> Tensor:
        """Return sums [sums, C / groups] of consecutive samples, for `indices` and `weights` from `locate_samples`."""
        bag_shape = -1, 4 * samples_per_sum
        return F.embedding_bag(
            indices.reshape(bag_shape), self._table, mode="sum", per_sample_weights=weights.reshape(bag_shape)
        )
