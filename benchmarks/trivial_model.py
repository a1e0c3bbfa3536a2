"""A detector that costs almost nothing, so that a benchmark measures the service around it.

`python -P trivial_model.py OUTPUT_DIRECTORY FORMAT...` exports it with whichever release of deformserve is importable.
"""

import sys

import torch
from torch import nn

from deformserve.export.custom import bundle_module

_CANDIDATE_COUNT = 100
# COCO's images have 7.3 objects on average.
_DETECTION_COUNT = 8
_LABELS = [f"category {index}" for index in range(80)]


class TrivialDetector(nn.Module):
    """Returns fixed boxes relative to each image's size, with scores that depend on its first pixel."""

    def __init__(self):
        super().__init__()
        # In thousandths, because a runtime casts only floating-point buffers to its precision.
        corners = torch.randint(500, (_CANDIDATE_COUNT, 2), generator=torch.Generator().manual_seed(0))
        self.register_buffer("relative_boxes", torch.cat([corners, corners + 400], 1))
        ranks = torch.arange(_CANDIDATE_COUNT)
        self.register_buffer("base_scores", torch.where(ranks < _DETECTION_COUNT, 900, 400) - 3 * ranks)
        self.register_buffer("labels", ranks % len(_LABELS))

    def forward(self, pixels, sizes):
        heights, widths = sizes[:, None, :1], sizes[:, None, 1:]
        boxes = self.relative_boxes.float() / 1000 * torch.cat([widths, heights, widths, heights], 2).float()
        scores = self.base_scores.float() / 1000 + pixels[:, :1, :1, :1].flatten(1).float() / 4096
        counts = torch.full_like(sizes[:, 0], self.labels.shape[0])
        return boxes, scores, self.labels.expand_as(scores), counts


if __name__ == "__main__":
    bundle_module(TrivialDetector(), sys.argv[1], _LABELS, name="trivial", formats=sys.argv[2:])
