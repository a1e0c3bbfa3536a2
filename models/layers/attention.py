"""The post-norm sublayers of a transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    """Multi-head attention, with a residual connection and layer normalization."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.head_width = head_count, width // head_count
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def split_heads(self, tokens: Tensor) -> Tensor:
        """Return [N, heads, tokens, head width] from [N, tokens, width]."""
        return torch.unflatten(tokens, 2, (self.head_count, self.head_width)).transpose(1, 2)

    def forward(self, residual: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each argument is [N, tokens, width], and the result has the shape of `residual`."""
        attended = F.scaled_dot_product_attention(
            self.split_heads(self.query(queries)),
            self.split_heads(self.key(keys)),
            self.split_heads(self.value(values)),
        )
        output: Tensor = self.norm(residual + self.out(attended.transpose(1, 2).flatten(2)))
        return output


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.norm(x + self.linear2(self.linear1(x).relu()))
        return output
