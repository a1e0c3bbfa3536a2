"""The multi-scale deformable attention sublayer of a transformer."""

import torch
from torch import Tensor, nn

from deformserve.models.ops import ms_deform_attn


class DeformableAttention(nn.Module):
    """Attention to a few predicted points of each level, with a residual connection and layer normalization."""

    def __init__(self, width: int, head_count: int, level_count: int, point_count: int) -> None:
        super().__init__()
        self.head_count, self.level_count, self.point_count = head_count, level_count, point_count
        self.sampling_offsets = nn.Linear(width, head_count * level_count * point_count * 2)
        self.attention_weights = nn.Linear(width, head_count * level_count * point_count)
        self.value_proj, self.output_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, residual: Tensor, queries: Tensor, memory: Tensor, levels: list[Tensor], centers: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Attend to the points `centers + offsets * scales`, in normalized coordinates.

        Args:
            residual, queries: [N, Q, width].
            memory: [N, S, width], the cells of all levels in row-major order.
            levels: feature maps [N, C, H, W], of which only the sizes are used.
            centers, scales: fp32, which broadcast to [N, Q, heads * levels * points * 2].

        Returns:
            The output [N, Q, width], and the points and the weights in the shapes that `ms_deform_attn` takes.
        """
        points = centers + self.sampling_offsets(queries).float() * scales
        points = torch.unflatten(points, 2, (self.head_count, self.level_count, self.point_count, 2))
        weights = torch.unflatten(self.attention_weights(queries).float(), 2, (self.head_count, -1)).softmax(3)
        weights = torch.unflatten(weights, 3, (self.level_count, self.point_count))
        level_tokens = self.value_proj(memory).split([level.shape[2] * level.shape[3] for level in levels], 1)
        values = [
            torch.unflatten(level_tokens[index], 1, (level.shape[2], level.shape[3])).permute(0, 3, 1, 2)
            for index, level in enumerate(levels)
        ]
        return self.norm(residual + self.output_proj(ms_deform_attn(values, points, weights))), points, weights
