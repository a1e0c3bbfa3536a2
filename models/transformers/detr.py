"""DETR's transformer (Carion et al. 2020). Every cell covers part of the image, so it needs no attention mask."""

import torch
from torch import Tensor, nn

from deformserve.models.layers.attention import Attention, FeedForward
from deformserve.models.layers.mlp import build_mlp
from deformserve.models.layers.sine_embedding import compute_periods, embed_grid
from deformserve.models.spec import DetrSpec


class EncoderLayer(nn.Module):
    def __init__(self, spec: DetrSpec) -> None:
        super().__init__()
        self.self_attn, self.ffn = Attention(spec.width, spec.heads), FeedForward(spec.width, spec.hidden)

    def forward(self, x: Tensor, position_embedding: Tensor) -> Tensor:
        keys = x + position_embedding
        output: Tensor = self.ffn(self.self_attn(x, keys, keys, x))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, spec: DetrSpec) -> None:
        super().__init__()
        self.self_attn, self.cross_attn = Attention(spec.width, spec.heads), Attention(spec.width, spec.heads)
        self.ffn = FeedForward(spec.width, spec.hidden)

    def forward(self, x: Tensor, query_embed: Tensor, memory_keys: Tensor, memory: Tensor) -> Tensor:
        keys = x + query_embed
        x = self.self_attn(x, keys, keys, x)
        output: Tensor = self.ffn(self.cross_attn(x, x + query_embed, memory_keys, memory))
        return output


class DetrTransformer(nn.Module):
    periods: Tensor

    def __init__(self, spec: DetrSpec, in_channels: int, class_count: int) -> None:
        super().__init__()
        self.input_proj = nn.Conv2d(in_channels, spec.width, 1)
        self.query_embed = nn.Parameter(torch.randn(spec.queries, spec.width))
        self.encoder = nn.ModuleList(EncoderLayer(spec) for _ in range(spec.layers))
        self.decoder = nn.ModuleList(DecoderLayer(spec) for _ in range(spec.layers))
        self.norm = nn.LayerNorm(spec.width)
        # The last class is "no object".
        self.cls_score = nn.Linear(spec.width, class_count + 1)
        self.bbox_pred = build_mlp([spec.width, spec.width, spec.width, 4])
        self.register_buffer("periods", compute_periods(spec.width // 4), persistent=False)

    def forward(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Propose objects from the backbone's last `feature_map` [N, C, H, W].

        Returns:
            Boxes [N, Q, 4] as cx, cy, w, h normalized to the image size; class probabilities [N, Q, classes];
            query features [N, Q, width]; and the encoder's memory [N, width, H, W].
        """
        batch_size, _, rows, columns = feature_map.shape
        memory = self.input_proj(feature_map).flatten(2).transpose(1, 2)
        position_embedding = embed_grid(feature_map, self.periods).type_as(memory)
        for encoder_layer in self.encoder:
            memory = encoder_layer(memory, position_embedding)
        memory_keys = memory + position_embedding
        queries = torch.zeros_like(self.query_embed).repeat(batch_size, 1, 1)
        for decoder_layer in self.decoder:
            queries = decoder_layer(queries, self.query_embed, memory_keys, memory)
        queries = self.norm(queries)
        probabilities = self.cls_score(queries).float().softmax(2)[:, :, :-1]
        memory_map = memory.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        return self.bbox_pred(queries).float().sigmoid(), probabilities, queries, memory_map

    def list_quantized_layers(self) -> list[nn.Module]:
        """Queries and keys stay in fp32, because the softmax amplifies their errors."""
        layers: list[nn.Module] = [self.input_proj]
        for module in self.modules():
            if isinstance(module, Attention):
                layers += [module.value, module.out]
            elif isinstance(module, FeedForward):
                layers += [module.linear1, module.linear2]
        return layers
