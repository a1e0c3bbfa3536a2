"""The sources of a deformable decoder's queries.

Each maps the memory [N, S, width] and its `levels` to `Queries`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deformserve.models.boxes import select_topk_padded, take
from deformserve.models.layers.mlp import build_mlp
from deformserve.models.layers.sine_embedding import compute_periods, embed_positions
from deformserve.models.spec import DeformableDetrSpec
from deformserve.models.transformers.deformable_encoder import compute_cell_centers

# The sigmoid of this logit is 1. Infinity would make later differences NaN.
_SATURATED_LOGIT = 100.0


class Queries(NamedTuple):
    content: Tensor
    """[N, Q, width]."""
    embedding: Tensor
    """[N, Q, width], which is added to `content` wherever that is a query or a key."""
    references: Tensor
    """Normalized fp32 points [N, Q, 2], or boxes [N, Q, 4] as cx, cy, w, h."""


class LearnedQueries(nn.Module):
    def __init__(self, spec: DeformableDetrSpec, width: int) -> None:
        super().__init__()
        self.query_embed = nn.Parameter(torch.randn(spec.queries, 2 * width))
        self.reference_pred = nn.Linear(width, 2)

    def forward(self, memory: Tensor, levels: list[Tensor]) -> Queries:
        embedding, content = self.query_embed.repeat(memory.shape[0], 1, 1).chunk(2, 2)
        return Queries(content, embedding, self.reference_pred(embedding).float().sigmoid())


class ProposalSelector(nn.Module):
    """Predicts a box from a square anchor on each of the highest-scoring cells of the memory."""

    def __init__(self, width: int, class_count: int, proposal_count: int) -> None:
        super().__init__()
        self.proposal_count, self.saturated_logit = proposal_count, _SATURATED_LOGIT
        self.projection, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.cls_score, self.bbox_pred = nn.Linear(width, class_count), build_mlp([width, width, width, 4])

    def forward(self, memory: Tensor, levels: list[Tensor]) -> Tensor:
        """Return normalized boxes [N, Q, 4] by descending score."""
        level_anchors = []
        for index, level in enumerate(levels):
            centers = compute_cell_centers(level)
            level_anchors.append(torch.cat([centers, torch.full_like(centers, 0.05 * (1 << index))], 1))
        anchors = torch.cat(level_anchors)
        is_valid = (anchors.amin(1, keepdim=True) > 0.01) & (anchors.amax(1, keepdim=True) < 0.99)
        anchor_logits = (anchors / (1 - anchors)).log().masked_fill(~is_valid, self.saturated_logit)
        features = self.norm(self.projection(memory * is_valid.type_as(memory)))
        _, indices = select_topk_padded(self.cls_score(features).float().amax(2), self.proposal_count)
        return torch.sigmoid(self.bbox_pred(take(features, indices)).float() + anchor_logits[indices])


class TwoStageQueries(nn.Module):
    """Deformable DETR's second stage derives both parts of each query from a proposal."""

    periods: Tensor

    def __init__(self, spec: DeformableDetrSpec, width: int) -> None:
        super().__init__()
        self.selector = ProposalSelector(width, 1, spec.queries)
        self.projection, self.norm = nn.Linear(2 * width, 2 * width), nn.LayerNorm(2 * width)
        self.register_buffer("periods", compute_periods(width // 4), persistent=False)

    def forward(self, memory: Tensor, levels: list[Tensor]) -> Queries:
        proposals = self.selector(memory, levels)
        features = embed_positions(proposals, self.periods).flatten(2).type_as(memory)
        embedding, content = self.norm(self.projection(features)).chunk(2, 2)
        return Queries(content, embedding, proposals)


class DinoQueries(nn.Module):
    """DINO pairs learned contents with proposals. Its decoder embeds the references anew in each layer."""

    def __init__(self, spec: DeformableDetrSpec, width: int, class_count: int) -> None:
        super().__init__()
        self.selector = ProposalSelector(width, class_count, spec.queries)
        self.query_embed = nn.Parameter(torch.randn(spec.queries, width))

    def forward(self, memory: Tensor, levels: list[Tensor]) -> Queries:
        content = self.query_embed.repeat(memory.shape[0], 1, 1)
        return Queries(content, torch.zeros_like(content), self.selector(memory, levels))
