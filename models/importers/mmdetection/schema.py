"""The sections that several families share, with MMDetection's keys and defaults."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from deformserve.models.importers.mmdetection.sections import ConfigSection, PositiveFloat, PositiveInt
from deformserve.models.spec import Quad

PerStageInts = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
PerStageFlags = tuple[bool, bool, bool, bool]
Probability = Annotated[float, Meta(ge=0, le=1)]


class BatchNorm(ConfigSection, frozen=True):
    type: Literal["BN", "BN2d", "SyncBN", "MMSyncBN"] = "BN"
    eps: PositiveFloat = 1e-5


class GroupNorm(ConfigSection, frozen=True):
    type: Literal["GN"] = "GN"
    num_groups: PositiveInt = 32


class Dcn(ConfigSection, frozen=True):
    type: Literal["DCN", "DCNv2"]
    deform_groups: PositiveInt = 1
    fallback_on_stride: bool = False


class ContextBlock(ConfigSection, frozen=True):
    type: Literal["ContextBlock"]
    ratio: PositiveFloat
    pooling_type: Literal["att"] = "att"
    fusion_types: tuple[Literal["channel_add"]] = ("channel_add",)


class Plugin(ConfigSection, frozen=True):
    cfg: ContextBlock
    position: Literal["after_conv3"]
    stages: PerStageFlags = (True, True, True, True)


class ResNet(ConfigSection, frozen=True):
    type: Literal["ResNet", "ResNeXt"]
    depth: Literal[18, 34, 50, 101, 152]
    in_channels: Literal[3] = 3
    num_stages: Literal[4] = 4
    base_channels: PositiveInt = 64
    stem_channels: PositiveInt | None = None
    groups: PositiveInt = 1
    base_width: PositiveInt = 4
    strides: PerStageInts = (1, 2, 2, 2)
    dilations: PerStageInts = (1, 1, 1, 1)
    out_indices: tuple[int, ...] = (0, 1, 2, 3)
    style: Literal["pytorch", "caffe"] = "pytorch"
    norm_cfg: BatchNorm | GroupNorm = BatchNorm()
    dcn: Dcn | None = None
    stage_with_dcn: PerStageFlags = (False, False, False, False)
    plugins: tuple[Plugin, ...] | None = None


class Fpn(ConfigSection, frozen=True):
    type: Literal["FPN"]
    in_channels: tuple[int, ...]
    out_channels: PositiveInt
    num_outs: PositiveInt
    start_level: Literal[0, 1, 2, 3] = 0
    end_level: Literal[-1] = -1
    add_extra_convs: bool | Literal["on_input", "on_lateral", "on_output"] = False
    extra_convs_on_inputs: bool = True
    relu_before_extra_convs: bool = False
    norm_cfg: GroupNorm | None = None
    no_norm_on_lateral: bool = False


class AnchorGenerator(ConfigSection, frozen=True):
    type: Literal["AnchorGenerator"]
    strides: tuple[PositiveInt, ...]
    ratios: tuple[PositiveFloat, ...]
    scales: tuple[PositiveFloat, ...] | None = None
    octave_base_scale: PositiveFloat | None = None
    scales_per_octave: PositiveInt = 1
    center_offset: float = 0.0


class BoxCoder(ConfigSection, frozen=True):
    type: Literal["DeltaXYWHBBoxCoder", "DistancePointBBoxCoder"] = "DeltaXYWHBBoxCoder"
    target_means: Quad = (0.0, 0.0, 0.0, 0.0)
    target_stds: Quad = (1.0, 1.0, 1.0, 1.0)


class ClassificationLoss(ConfigSection, frozen=True):
    """The classification loss, which determines whether scores are a sigmoid or a softmax of the logits."""

    type: Literal["CrossEntropyLoss", "FocalLoss", "QualityFocalLoss", "VarifocalLoss"]
    use_sigmoid: bool | None = None

    @property
    def is_sigmoid(self) -> bool:
        return self.type != "CrossEntropyLoss" if self.use_sigmoid is None else self.use_sigmoid


class Head(ConfigSection, frozen=True, kw_only=True):
    test_cfg: Any = None
    """Ignored: MMDetection overwrites it with the model's `test_cfg`, and a config saved afterwards has that copy."""


class AnchorHead(Head, frozen=True, kw_only=True):
    in_channels: PositiveInt
    anchor_generator: AnchorGenerator
    feat_channels: PositiveInt = 256
    bbox_coder: BoxCoder = BoxCoder()
    loss_cls: ClassificationLoss = ClassificationLoss("CrossEntropyLoss", True)


class Nms(ConfigSection, frozen=True):
    iou_threshold: Probability
    type: Literal["nms"] = "nms"


class SoftNms(ConfigSection, frozen=True):
    type: Literal["soft_nms"]
    iou_threshold: Probability = 0.3
    method: Literal["naive", "linear", "gaussian"] = "linear"
    sigma: PositiveFloat = 0.5
    min_score: PositiveFloat = 1e-3


class NmsTestConfig(ConfigSection, frozen=True, kw_only=True):
    score_thr: float
    nms: Nms | SoftNms
    max_per_img: PositiveInt


class DenseTestConfig(NmsTestConfig, frozen=True, kw_only=True):
    nms_pre: PositiveInt
    # MMDetection measures it in pixels of the original image, whose size is not an input of the model.
    min_bbox_size: Literal[-1, 0] = -1


class DataPreprocessor(ConfigSection, frozen=True):
    type: Literal["DetDataPreprocessor"]
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    bgr_to_rgb: bool = False
    rgb_to_bgr: bool = False
    pad_size_divisor: PositiveInt = 1


class Model(ConfigSection, frozen=True, kw_only=True):
    data_preprocessor: DataPreprocessor | None = None
