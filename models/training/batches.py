"""Training samples, and their conversion to a detector's inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from deformserve.models.preprocessing.padding import compute_batch_padded_size, pad_images
from deformserve.models.spec import InputSpec

CROWD_LABEL = -1
"""The label of a region whose instances are not annotated individually. It is neither foreground nor background."""


class Sample(NamedTuple):
    pixels: NDArray[Any]
    """RGB uint8 [H, W, 3]."""
    boxes: NDArray[Any]
    """[G, 4] as x1, y1, x2, y2 in the coordinates of `pixels`."""
    labels: NDArray[Any]
    """int64 [G]."""


class GroundTruth(NamedTuple):
    """The `boxes` and `labels` of one `Sample`, as tensors."""

    boxes: Tensor
    labels: Tensor


def collate_samples(
    samples: Sequence[Sample], input_spec: InputSpec, device: torch.device
) -> tuple[Tensor, Tensor, list[GroundTruth]]:
    """Return padded uint8 pixels [N, H, W, 3], int64 sizes [N, 2] and each sample's ground truth, on `device`."""
    images = [sample.pixels for sample in samples]
    pixels, sizes = pad_images(images, compute_batch_padded_size(images, input_spec))
    ground_truths = [
        GroundTruth(
            torch.tensor(sample.boxes, dtype=torch.float32, device=device), torch.tensor(sample.labels, device=device)
        )
        for sample in samples
    ]
    return torch.from_numpy(pixels).to(device), torch.from_numpy(sizes).to(device), ground_truths
