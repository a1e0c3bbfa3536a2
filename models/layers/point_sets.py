"""Sets of nine points for each cell, as fp32 [N, 18, H, W]: (x, y) pairs in cells, relative to that cell."""

import torch
from torch import Tensor


def build_regular_points() -> Tensor:
    """Return the points [1, 18, 1, 1] that a plain 3 x 3 convolution reads, in row-major order."""
    return torch.tensor([[x, y] for y in (-1.0, 0.0, 1.0) for x in (-1.0, 0.0, 1.0)]).view(1, 18, 1, 1)


def spread_points(low: Tensor, middle: Tensor, high: Tensor) -> Tensor:
    """Return the 3 x 3 grid whose columns and rows are at the (x, y) of `low`, `middle` and `high` [N, 2, H, W]."""
    lines, planes = [low, middle, high], []
    for row_line in lines:
        for column_line in lines:
            planes += [column_line[:, :1], row_line[:, 1:]]
    return torch.cat(planes, 1)


def swap_axes_of_pairs(pairs: Tensor) -> Tensor:
    """Convert `pairs` [N, 2 * P, H, W] between (x, y) and the (y, x) of a deformable convolution's offsets."""
    return torch.stack([pairs[:, 1::2], pairs[:, 0::2]], 2).flatten(1, 2)
