"""GCNet's global context block (Cao et al. 2019)."""

import torch
from torch import Tensor, nn


class GlobalContextBlock(nn.Module):
    """Adds to every cell a transform of one attention-weighted mean over all cells."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.attention = nn.Conv2d(channels, 1, 1)
        self.transform = nn.Sequential(
            nn.Linear(channels, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        """`x` and the result are [N, C, H, W]."""
        # A weight is about 1 / (H * W), which is subnormal in fp16.
        weights = self.attention(x).flatten(2).float().softmax(2)
        mean = torch.bmm(weights, x.flatten(2).transpose(1, 2).float())[:, 0].type_as(x)
        output: Tensor = x + self.transform(mean)[:, :, None, None]
        return output
