"""The decoder of Deformable DETR and of DINO (Zhang et al. 2023)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deformserve.models.layers.attention import Attention, FeedForward
from deformserve.models.layers.deform_attention import DeformableAttention
from deformserve.models.layers.mlp import build_mlp
from deformserve.models.layers.sine_embedding import compute_periods, embed_positions
from deformserve.models.spec import DeformableDetrSpec
from deformserve.models.transformers.queries import Queries


class DecoderOutputs(NamedTuple):
    logits: Tensor
    """fp32 [N, Q, classes]."""
    boxes: Tensor
    """Normalized fp32 [N, Q, 4] as cx, cy, w, h."""
    points: Tensor
    """Normalized fp32 [N, Q, layers, heads, levels, points, 2]."""
    weights: Tensor
    """fp32 [N, Q, layers, heads, levels, points]."""


def _refine_references(references: Tensor, deltas: Tensor, epsilon: float) -> Tensor:
    """Return boxes [N, Q, 4] from points or boxes `references`, and `deltas` [N, Q, 4] to their logits."""
    logits = (references.clamp(min=epsilon) / (1 - references).clamp(min=epsilon)).log()
    if references.shape[2] == 2:
        logits = torch.cat([logits, torch.zeros_like(logits)], 2)
    return (deltas.float() + logits).sigmoid()


class DeformableDecoderLayer(nn.Module):
    def __init__(self, spec: DeformableDetrSpec, width: int, level_count: int, refines_references: bool) -> None:
        super().__init__()
        self.point_count, self.sample_count = spec.points, spec.heads * level_count * spec.points
        self.epsilon = 1e-3 if spec.query_source == "dino" else 1e-5
        self.self_attn = Attention(width, spec.heads)
        self.cross_attn = DeformableAttention(width, spec.heads, level_count, spec.points)
        self.ffn = FeedForward(width, spec.decoder_hidden)
        self.bbox_pred = build_mlp([width, width, width, 4]) if refines_references else None

    def forward(
        self, queries: Queries, memory: Tensor, levels: list[Tensor], cell_scales: Tensor
    ) -> tuple[Queries, Tensor, Tensor]:
        """Return the next queries, and the attention's points and weights."""
        x, embedding, references = queries
        keys = x + embedding
        x = self.self_attn(x, keys, keys, x)
        centers, scales = references[:, :, :2].repeat(1, 1, self.sample_count), cell_scales
        if references.shape[2] == 4:
            scales = (references[:, :, 2:] / (2 * self.point_count)).repeat(1, 1, self.sample_count)
        x, points, weights = self.cross_attn(x, x + embedding, memory, levels, centers, scales)
        x = self.ffn(x)
        if self.bbox_pred is not None:
            references = _refine_references(references, self.bbox_pred(x), self.epsilon)
        return Queries(x, embedding, references), points, weights


class DeformableDecoder(nn.Module):
    periods: Tensor

    def __init__(self, spec: DeformableDetrSpec, width: int, level_count: int, class_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DeformableDecoderLayer(spec, width, level_count, spec.refine_boxes and index + 1 < spec.decoder_layers)
            for index in range(spec.decoder_layers)
        )
        is_dino = spec.query_source == "dino"
        self.ref_point_head = build_mlp([2 * width, width, width]) if is_dino else None
        self.norm = nn.LayerNorm(width) if is_dino else nn.Identity()
        self.cls_score, self.bbox_pred = nn.Linear(width, class_count), build_mlp([width, width, width, 4])
        self.register_buffer("periods", compute_periods(width // 4), persistent=False)

    def forward(self, queries: Queries, memory: Tensor, levels: list[Tensor], cell_scales: Tensor) -> DecoderOutputs:
        """`memory` and `cell_scales` are the encoder's outputs for `levels`."""
        points, weights = [], []
        for layer in self.layers:
            if self.ref_point_head is not None:
                content, _, boxes = queries
                y_first = torch.cat([boxes[:, :, 1:2], boxes[:, :, :1], boxes[:, :, 2:]], 2)
                embedding = self.ref_point_head(embed_positions(y_first, self.periods).flatten(2).type_as(content))
                queries = Queries(content, embedding, boxes)
            queries, layer_points, layer_weights = layer(queries, memory, levels, cell_scales)
            points.append(layer_points)
            weights.append(layer_weights)
        x = self.norm(queries.content)
        boxes = _refine_references(queries.references, self.bbox_pred(x), 1e-5)
        return DecoderOutputs(self.cls_score(x).float(), boxes, torch.stack(points, 2), torch.stack(weights, 2))
