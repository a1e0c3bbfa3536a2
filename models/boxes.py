"""Fixed-shape operations on batches of predictions. Boxes are fp32 x1, y1, x2, y2."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Gather each image's own `indices` [N, K] from `values` [N, M, ...], and return [N, K, ...]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], indices]


def clip(boxes: Tensor, extent: Tensor) -> Tensor:
    """Clip `boxes` [N, K, 4] to the image bounds `extent` [N, 1, 4], given as width, height, width, height."""
    return torch.minimum(boxes.clamp(min=0), extent)


def convert_to_corners(centers: Tensor, sizes: Tensor) -> Tensor:
    """Return boxes [N, K, 4] from their `centers` [N, K, 2] and `sizes` [N, K, 2]."""
    half_sizes = sizes / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], 2)


def select_topk_padded(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest of `scores` [N, M] and their indices. Past M, the scores are minus infinity."""
    top_scores, indices = F.pad(scores, (0, count), value=-math.inf).topk(count)
    return top_scores, indices.clamp(max=scores.shape[1] - 1)


def flatten_predictions(predictions: Tensor, channels: int) -> Tensor:
    """Return fp32 [N, H * W * A, channels] from `predictions` [N, A * channels, H, W]."""
    return predictions.permute(0, 2, 3, 1).reshape(predictions.shape[0], -1, channels).float()


def sample_raw_predictions(predictions: Tensor, step: int = 31, start: int = 0) -> Tensor:
    """Return `predictions[:, start::step]` [N, M, channels] as [N, W]. It is finite only if all predictions are."""
    total = predictions.flatten(1).sum(1, keepdim=True)
    return predictions[:, start::step].flatten(1) + (total - total)


def attach_raw_predictions(outputs: dict[str, Tensor], raw_predictions: Tensor) -> dict[str, Tensor]:
    """Add `raw_predictions` [N, W] to `outputs`, and make an image's scores NaN unless they are all finite.

    NMS skips non-finite candidates, so an overflow would otherwise look like an image with no objects.
    """
    outputs["witness"] = raw_predictions
    outputs["scores"] = outputs["scores"] + (raw_predictions - raw_predictions).sum(1, keepdim=True)
    return outputs
