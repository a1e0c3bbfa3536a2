"""The config sections of the single-stage heads on an FPN.

Each one's `convert` returns its spec, from the strides of its feature maps and the options of `test_cfg`.
"""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    check_strides,
    convert_anchors,
    convert_box_coder,
    get_norm_groups,
)
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveFloat,
    PositiveInt,
    build_unsupported_error,
    require_value,
)
from deformserve.models.spec import (
    AnchorSpec,
    DenseSpec,
    FcosSpec,
    FoveaSpec,
    NmsSpec,
    RepPointsSpec,
    ToodSpec,
    TowerSpec,
    VfNetSpec,
)

_KEY_PATH = "model.bbox_head"
Strides = tuple[int, ...]


class SingleAnchorHead(schema.AnchorHead, frozen=True, kw_only=True):
    num_classes: PositiveInt
    stacked_convs: Annotated[int, Meta(ge=0, le=100)] = 4
    norm_cfg: schema.GroupNorm = schema.GroupNorm()

    def convert_single_anchor(self, strides: Strides) -> AnchorSpec:
        anchors = convert_anchors(self, strides, _KEY_PATH)
        if len(anchors.scales) * len(anchors.ratios) != 1:
            raise build_unsupported_error(
                f"{_KEY_PATH}.anchor_generator.ratios", anchors.ratios, "each cell must have one anchor"
            )
        return anchors


class AtssHead(SingleAnchorHead, frozen=True):
    type: Literal["ATSSHead", "GFLHead"]
    reg_max: PositiveInt = 16
    pred_kernel_size: Literal[1, 3, 5] = 3

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> DenseSpec:
        anchors, norm_groups = self.convert_single_anchor(strides), self.norm_cfg.num_groups
        spec = DenseSpec(self.feat_channels, self.stacked_convs, norm_groups, anchors, topk, nms)
        if self.type == "GFLHead":
            return replace(spec, distance_bins=self.reg_max + 1)
        box_coder = convert_box_coder(self.bbox_coder, _KEY_PATH)
        return replace(spec, box_coder=box_coder, predictor_kernel=self.pred_kernel_size)


class ToodHead(SingleAnchorHead, frozen=True, kw_only=True):
    type: Literal["TOODHead"]
    stacked_convs: PositiveInt = 4
    num_dcn: Annotated[int, Meta(ge=0, le=100)] = 0
    anchor_type: Literal["anchor_free", "anchor_based"] = "anchor_free"

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> ToodSpec:
        deformable = tuple(range(self.num_dcn))
        tower = TowerSpec(self.feat_channels, self.stacked_convs, self.norm_cfg.num_groups, deformable, offset_groups=4)
        box_coder = convert_box_coder(self.bbox_coder, _KEY_PATH) if self.anchor_type == "anchor_based" else None
        return ToodSpec(tower, topk, nms, self.convert_single_anchor(strides), box_coder)


class PointCoder(ConfigSection, frozen=True):
    type: Literal["DistancePointBBoxCoder"] = "DistancePointBBoxCoder"


class AnchorFreeHead(schema.Head, frozen=True, kw_only=True):
    num_classes: PositiveInt
    in_channels: PositiveInt
    feat_channels: PositiveInt = 256
    stacked_convs: PositiveInt = 4
    strides: tuple[PositiveInt, ...] = (4, 8, 16, 32, 64)
    dcn_on_last_conv: bool = False
    norm_cfg: schema.GroupNorm | None = None
    bbox_coder: PointCoder = PointCoder()
    loss_cls: schema.ClassificationLoss = schema.ClassificationLoss("FocalLoss")

    def convert_tower(self, strides: Strides, strides_option: str = "strides") -> TowerSpec:
        require_value(f"{_KEY_PATH}.loss_cls.use_sigmoid", self.loss_cls.is_sigmoid, True)
        check_strides(f"{_KEY_PATH}.{strides_option}", getattr(self, strides_option), strides)
        deformable = (self.stacked_convs - 1,) if self.dcn_on_last_conv else ()
        return TowerSpec(self.feat_channels, self.stacked_convs, get_norm_groups(self.norm_cfg), deformable)


def _select_levels(option: str, values: tuple[float, ...], strides: Strides) -> tuple[float, ...]:
    if len(values) < len(strides):
        raise CheckpointError(f"{_KEY_PATH}.{option} has {len(values)} entries, but there are {len(strides)} levels")
    return values[: len(strides)]


class FcosHead(AnchorFreeHead, frozen=True, kw_only=True):
    type: Literal["FCOSHead"]
    norm_cfg: schema.GroupNorm | None = schema.GroupNorm()
    norm_on_bbox: bool = False
    centerness_on_reg: bool = False

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> FcosSpec:
        return FcosSpec(self.convert_tower(strides), topk, nms, self.norm_on_bbox, self.centerness_on_reg)


class VfNetHead(AnchorFreeHead, frozen=True, kw_only=True):
    type: Literal["VFNetHead"]
    norm_cfg: schema.GroupNorm | None = schema.GroupNorm()
    regress_ranges: tuple[tuple[float, float], ...] = ((-1, 64), (64, 128), (128, 256), (256, 512), (512, 1e8))
    bbox_norm_type: Literal["reg_denom", "stride"] = "reg_denom"
    use_atss: bool = True
    anchor_generator: schema.AnchorGenerator = schema.AnchorGenerator("AnchorGenerator", (8, 16, 32, 64, 128), (1,))

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> VfNetSpec:
        tower, generator = self.convert_tower(strides), self.anchor_generator
        check_strides(f"{_KEY_PATH}.anchor_generator.strides", generator.strides, strides)
        # The last range has no upper limit, so its unit is twice the previous one's.
        limits = [limit for _, limit in self.regress_ranges[:-1]]
        units = _select_levels("regress_ranges", (*limits, *(2 * limit for limit in limits[-1:])), strides)
        center_offset = generator.center_offset if self.use_atss else 0.5
        return VfNetSpec(tower, topk, nms, strides if self.bbox_norm_type == "stride" else units, center_offset)


class RepPointsHead(AnchorFreeHead, frozen=True):
    type: Literal["RepPointsHead"]
    point_feat_channels: PositiveInt = 256
    num_points: Literal[9] = 9
    point_strides: tuple[PositiveInt, ...] = (8, 16, 32, 64, 128)
    point_base_scale: PositiveFloat = 4
    use_grid_points: bool = False
    center_init: bool = True
    transform_method: Literal["moment", "minmax", "partial_minmax"] = "moment"

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> RepPointsSpec:
        # This head builds its own towers, and ignores `dcn_on_last_conv`.
        tower = replace(self.convert_tower(strides, "point_strides"), deformable=())
        side = self.point_base_scale if self.use_grid_points or not self.center_init else 0
        return RepPointsSpec(
            tower, topk, nms, self.point_feat_channels, self.transform_method, side, self.use_grid_points
        )


class FoveaHead(AnchorFreeHead, frozen=True):
    type: Literal["FoveaHead"]
    base_edge_list: tuple[PositiveFloat, ...] = (16, 32, 64, 128, 256)
    with_deform: bool = False
    deform_groups: PositiveInt = 4

    def convert(self, strides: Strides, topk: int, nms: NmsSpec) -> FoveaSpec:
        units = _select_levels("base_edge_list", self.base_edge_list, strides)
        return FoveaSpec(self.convert_tower(strides), topk, nms, units, self.deform_groups * self.with_deform)


PyramidHead = AtssHead | ToodHead | FcosHead | VfNetHead | RepPointsHead | FoveaHead

_TOWER_RENAMES = {r"^class_tower\.layers": "cls_convs", r"^box_tower\.layers": "reg_convs"}
_FCOS_RENAMES = _TOWER_RENAMES | {"^cls_score": "conv_cls", "^bbox_pred": "conv_reg", "^centerness": "conv_centerness"}
LAYER_RENAMES: dict[type, dict[str, str]] = {
    FcosHead: _FCOS_RENAMES,
    FoveaHead: _FCOS_RENAMES
    | {
        r"^aligned_tower\.offset": "feature_adaption.conv_offset",
        r"^aligned_tower\.alignment_conv": "feature_adaption.conv_adaption",
        r"^aligned_tower\.conv1": "cls_convs.0",
        r"^aligned_tower\.conv2": "cls_convs.1",
    },
    VfNetHead: _TOWER_RENAMES
    | {
        "^initial_conv": "vfnet_reg_conv",
        "^initial_pred": "vfnet_reg",
        "^box_conv": "vfnet_reg_refine_dconv",
        "^bbox_pred": "vfnet_reg_refine",
        "^class_conv": "vfnet_cls_dconv",
        "^cls_score": "vfnet_cls",
    },
    RepPointsHead: _TOWER_RENAMES
    | {
        "^initial_conv": "reppoints_pts_init_conv",
        "^initial_pred": "reppoints_pts_init_out",
        "^box_conv": "reppoints_pts_refine_conv",
        "^bbox_pred": "reppoints_pts_refine_out",
        "^class_conv": "reppoints_cls_conv",
        "^cls_score": "reppoints_cls_out",
    },
    ToodHead: {
        r"^tower\.layers": "inter_convs",
        "^class_decomposition": "cls_decomp",
        "^box_decomposition": "reg_decomp",
        "^alignment_conv": "cls_prob_module.0",
        "^alignment_pred": "cls_prob_module.2",
        "^offset_conv": "reg_offset_module.0",
        "^offset_pred": "reg_offset_module.2",
        "^cls_score": "tood_cls",
        "^bbox_pred": "tood_reg",
    },
}
"""The `renames` of `load_modules` for each head."""
