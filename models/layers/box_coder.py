"""Converts between boxes and the deltas dx, dy, dw, dh."""

import math

import torch
from torch import Tensor, nn

from deformserve.models.spec import BoxCoderSpec


class BoxCoder(nn.Module):
    stds: Tensor
    means: Tensor

    def __init__(self, spec: BoxCoderSpec) -> None:
        super().__init__()
        self.register_buffer("stds", torch.tensor(spec.stds), persistent=False)
        self.register_buffer("means", torch.tensor(spec.means), persistent=False)
        self.max_log_scale = math.log(1000 / 16)

    def forward(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        """Return `boxes` [..., K or 1, 4] with `deltas` [..., K, 4] applied."""
        # K is the last axis, because ONNX runtimes broadcast slowly over a short one.
        top_left, bottom_right = boxes.transpose(-1, -2).chunk(2, -2)
        shifts, log_scales = (deltas.transpose(-1, -2) * self.stds[:, None] + self.means[:, None]).chunk(2, -2)
        sizes = bottom_right - top_left
        centers = (top_left + bottom_right) * 0.5 + sizes * shifts
        half_sizes = sizes * log_scales.clamp(-self.max_log_scale, self.max_log_scale).exp() * 0.5
        return torch.cat([centers - half_sizes, centers + half_sizes], -2).transpose(-1, -2).contiguous()

    def decode_maps(self, anchors: Tensor, deltas: Tensor) -> Tensor:
        """Return boxes [N, 4, H, W], from `deltas` of that shape and one of `anchors` [H * W, 4] for each cell."""
        return self.forward(anchors, deltas.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(deltas.shape)

    def encode(self, boxes: Tensor, targets: Tensor) -> Tensor:
        """Return the deltas [..., 4] that turn `boxes` [..., 4] into `targets` [..., 4]."""
        sizes, target_sizes = boxes[..., 2:] - boxes[..., :2], targets[..., 2:] - targets[..., :2]
        shifts = (targets[..., :2] + target_sizes / 2 - boxes[..., :2] - sizes / 2) / sizes
        return (torch.cat([shifts, (target_sizes / sizes).log()], -1) - self.means) / self.stds
