"""The head of FoveaBox (Kong et al. 2020), whose feature alignment derives offsets from each cell's own box."""

from torch import Tensor, nn

from deformserve.models.dense_heads.head import (
    LevelPredictions,
    PyramidHead,
    compute_cell_grid,
    convert_distances_to_boxes,
)
from deformserve.models.dense_heads.tower import Tower
from deformserve.models.geometry import DeformableLayer
from deformserve.models.layers.convs import ConvRelu, GuidedDeformConv
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.spec import FoveaSpec


class AlignedTower(nn.Module):
    def __init__(self, width: int, norm_groups: int | None, offset_groups: int) -> None:
        super().__init__()
        self.offset = nn.Conv2d(4, 18 * offset_groups, 1, bias=False)
        self.alignment_conv, self.offset_groups = GuidedDeformConv(width, width, 3), offset_groups
        self.conv1 = ConvRelu(width, 4 * width, 3, norm_groups=norm_groups)
        self.conv2 = ConvRelu(4 * width, 4 * width, 1, norm_groups=norm_groups)

    def forward(self, x: Tensor, distances: Tensor, outputs: dict[str, Tensor]) -> Tensor:
        """Return [N, 4 * width, H, W], sampled from `x` according to `distances` [N, 4, H, W]."""
        outputs["alignment.offsets"] = offsets = self.offset(distances.type_as(x))
        output: Tensor = self.conv2(self.conv1(self.alignment_conv(x, offsets).relu()))
        return output


class FoveaHead(PyramidHead):
    def __init__(self, spec: FoveaSpec, features: FeatureInfo, class_count: int) -> None:
        super().__init__(features, class_count, spec.pre_nms_topk, spec.nms)
        width, groups, self.clip_inset = spec.tower.width, spec.alignment_groups, 1
        self.distance_units = list(map(float, spec.distance_units))
        self.aligned_tower = AlignedTower(width, spec.tower.norm_groups, groups) if groups else None
        self.class_tower = None if groups else Tower(spec.tower, features.channels, "class_tower")
        self.box_tower = Tower(spec.tower, features.channels, "box_tower")
        self.cls_score = nn.Conv2d(4 * width if groups else width, class_count, 3, padding=1)
        self.bbox_pred = nn.Conv2d(width, 4, 3, padding=1)

    def predict_level(self, x: Tensor, level: int, outputs: dict[str, Tensor]) -> LevelPredictions:
        regression = self.bbox_pred(self.box_tower(x, outputs)[-1]).float()
        distances = regression.exp()
        if self.aligned_tower is not None:
            x = self.aligned_tower(x, distances, outputs)
        if self.class_tower is not None:
            x = self.class_tower(x, outputs)[-1]
        logits, centers = self.cls_score(x).float(), (compute_cell_grid(regression) + 0.5) * self.strides[level]
        boxes = convert_distances_to_boxes(centers, distances * self.distance_units[level])
        return LevelPredictions(logits.sigmoid(), boxes, [logits, regression], None, None)

    def list_branches(self) -> list[list[DeformableLayer]]:
        branches = [tower.deformable_layers for tower in (self.class_tower, self.box_tower) if tower is not None]
        if (tower := self.aligned_tower) is not None:
            branches.append([tower.alignment_conv.describe_layer("alignment", tower.offset_groups)])
        return branches
