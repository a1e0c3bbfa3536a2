"""Sinusoidal embeddings of normalized positions."""

import math

import torch
from torch import Tensor


def compute_periods(count: int, temperature: float = 10000.0) -> Tensor:
    """Return `count` periods in geometric progression, from 1 to below `temperature`."""
    periods: Tensor = temperature ** (torch.arange(count) / count)
    return periods


def embed_positions(positions: Tensor, periods: Tensor) -> Tensor:
    """Return [..., 2 * len(periods)], as interleaved sines and cosines, for `positions` [...] from 0 to 1."""
    angles = (positions * (2 * math.pi)).unsqueeze(-1) / periods
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def compute_cell_fractions(cell_count: int, offset: float, device: torch.device) -> Tensor:
    """Return `(index + offset) / cell_count` for each index below `cell_count`, in fp32."""
    return (torch.arange(cell_count, device=device).float() + offset) / cell_count


def embed_grid(feature_map: Tensor, periods: Tensor, offset: float = 0.0) -> Tensor:
    """Return [H * W, 4 * len(periods)] for `feature_map` [N, C, H, W]: each cell's row, then its column.

    Rows and columns are counted from `1 + offset`.
    """
    _, _, rows, columns = feature_map.shape
    row_embedding = embed_positions(compute_cell_fractions(rows, 1 + offset, periods.device), periods)
    column_embedding = embed_positions(compute_cell_fractions(columns, 1 + offset, periods.device), periods)
    embeddings = [row_embedding[:, None].expand(-1, columns, -1), column_embedding[None].expand(rows, -1, -1)]
    return torch.cat(embeddings, 2).flatten(0, 1)
