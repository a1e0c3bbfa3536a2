"""The encoder of Deformable DETR (Zhu et al. 2021). The input has no padding, so it needs no mask."""

import torch
from torch import Tensor, nn

from deformserve.models.layers.attention import FeedForward
from deformserve.models.layers.deform_attention import DeformableAttention
from deformserve.models.layers.sine_embedding import compute_cell_fractions, compute_periods, embed_grid
from deformserve.models.spec import DeformableDetrSpec


def compute_cell_centers(level: Tensor) -> Tensor:
    """Return the normalized (x, y) [H * W, 2] of each cell's center, for the feature map `level` [N, C, H, W]."""
    _, _, rows, columns = level.shape
    x = compute_cell_fractions(columns, 0.5, level.device)[None].expand(rows, -1)
    y = compute_cell_fractions(rows, 0.5, level.device)[:, None].expand(-1, columns)
    return torch.stack([x, y], 2).flatten(0, 1)


def compute_level_sizes(levels: list[Tensor]) -> Tensor:
    """Return fp32 [levels, 2]: the width and height of each of `levels` [N, C, H, W], with no copy from the host."""
    sizes = []
    for level in levels:
        sizes += [torch.full([1], level.shape[axis], dtype=torch.float32, device=level.device) for axis in [3, 2]]
    return torch.cat(sizes).view(-1, 2)


class DeformableEncoderLayer(nn.Module):
    def __init__(self, spec: DeformableDetrSpec, width: int, level_count: int) -> None:
        super().__init__()
        self.self_attn = DeformableAttention(width, spec.heads, level_count, spec.points)
        self.ffn = FeedForward(width, spec.encoder_hidden)

    def forward(self, x: Tensor, embedding: Tensor, levels: list[Tensor], centers: Tensor, scales: Tensor) -> Tensor:
        output: Tensor = self.ffn(self.self_attn(x, x + embedding, x, levels, centers, scales)[0])
        return output


class DeformableEncoder(nn.Module):
    periods: Tensor

    def __init__(self, spec: DeformableDetrSpec, width: int, level_count: int) -> None:
        super().__init__()
        self.head_count, self.point_count, self.position_offset = spec.heads, spec.points, float(spec.position_offset)
        self.level_embed = nn.Parameter(torch.randn(level_count, width))
        self.layers = nn.ModuleList(
            DeformableEncoderLayer(spec, width, level_count) for _ in range(spec.encoder_layers)
        )
        self.register_buffer("periods", compute_periods(width // 4, spec.position_temperature), persistent=False)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Encode `levels` [N, width, H, W].

        Returns:
            The memory [N, S, width], and the scales [heads * levels * points * 2] that normalize offsets in cells.
        """
        memory = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        embeddings = [
            embed_grid(level, self.periods, self.position_offset).type_as(memory) + self.level_embed[index]
            for index, level in enumerate(levels)
        ]
        embedding = torch.cat(embeddings)
        # The last axis is long, because runtimes broadcast slowly over an axis of two.
        centers = torch.cat([compute_cell_centers(level) for level in levels])
        centers = centers.repeat(1, self.head_count * len(levels) * self.point_count)
        scales = (1 / compute_level_sizes(levels)).repeat(self.head_count, self.point_count).flatten()
        for layer in self.layers:
            memory = layer(memory, embedding, levels, centers, scales)
        return memory, scales
