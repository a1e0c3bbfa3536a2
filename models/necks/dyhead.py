"""DyHead (Dai et al. 2021): spatial, scale and task attention over a feature pyramid."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deformserve.models.geometry import DeformableLayer
from deformserve.models.layers.convs import GuidedDeformConv
from deformserve.models.layers.shared_layers import add_level_outputs

_NORM_GROUPS = 16


def _reinterpret_planes(planes: Tensor, feature_map: Tensor) -> Tensor:
    """Return the leading values of each image of `planes` [N, D, H, W], at the smaller size of `feature_map`.

    DyHead passes one level's offsets to the convolution of a coarser level. mmcv's kernel does not check their shape,
    and reads their memory in this way, so every trained model depends on it.
    """
    batch_size, plane_count, _, _ = planes.shape
    _, _, height, width = feature_map.shape
    indices = torch.arange(plane_count * height * width, device=planes.device)
    return planes.flatten(1).index_select(1, indices).view(batch_size, plane_count, height, width)


class DyHeadBlock(nn.Module):
    def __init__(self, width: int, name: str) -> None:
        super().__init__()
        self.name, self.offset = name, nn.Conv2d(width, 27, 3, padding=1)
        self.from_finer = GuidedDeformConv(width, width, 3, 2, norm_groups=_NORM_GROUPS)
        self.from_same = GuidedDeformConv(width, width, 3, norm_groups=_NORM_GROUPS)
        self.from_coarser = GuidedDeformConv(width, width, 3, norm_groups=_NORM_GROUPS)
        self.scale_attention = nn.Conv2d(width, 1, 1)
        self.task_attention = nn.Sequential(
            nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, 4 * width, 1), nn.Hardsigmoid()
        )

    def weight_by_scale(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.scale_attention(x.mean([2, 3], keepdim=True)).relu())

    def apply_dynamic_relu(self, x: Tensor) -> Tensor:
        coefficients = self.task_attention(x.mean([2, 3], keepdim=True)) - 0.5
        first_slope, first_bias, second_slope, second_bias = coefficients.chunk(4, 1)
        return torch.maximum(x * (2 * first_slope + 1) + first_bias, x * (2 * second_slope) + second_bias)

    def forward(self, levels: list[Tensor], outputs: dict[str, Tensor]) -> list[Tensor]:
        """Return new `levels` [N, width, H, W], and add each one's offsets and modulation to `outputs`."""
        results = []
        for level, x in enumerate(levels):
            predictions = self.offset(x)
            offsets, modulation = predictions[:, :18], predictions[:, 18:].sigmoid()
            level_outputs = {self.name + ".offsets": offsets, self.name + ".masks": modulation}
            add_level_outputs(outputs, level_outputs, "dyhead", level)
            total, term_count = self.weight_by_scale(self.from_same(x, offsets, modulation)), 1
            if level > 0:
                total = total + self.weight_by_scale(self.from_finer(levels[level - 1], offsets, modulation))
                term_count += 1
            if level + 1 < len(levels):
                coarse = levels[level + 1]
                coarse = self.from_coarser(
                    coarse, _reinterpret_planes(offsets, coarse), _reinterpret_planes(modulation, coarse)
                )
                upsampled = F.interpolate(coarse, [x.shape[2], x.shape[3]], mode="bilinear", align_corners=True)
                total = total + self.weight_by_scale(upsampled)
                term_count += 1
            results.append(self.apply_dynamic_relu(total / term_count))
        return results

    def describe_layer(self) -> DeformableLayer:
        """Return the description of the convolution that reads the output's own level."""
        return self.from_same.describe_layer(self.name, modulated=True)
