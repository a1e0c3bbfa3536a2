"""A detector's architecture, as plain data that checkpoints and bundles store.

The defaults of `InputSpec`, `ResNetSpec` and `DetectorSpec` describe the default detector.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from deformserve.models.geometry import ResizeTransform, compute_padded_size

_STORED_KEYS = {
    "backbone": "trunk",
    "proposal_generator": "proposer",
    "roi_head": "head",
    "center_offset": "centre",
    "max_detections": "keep",
    "iou_threshold": "overlap",
    "score_threshold": "least_score",
    "min_box_size": "least_side",
    "pre_nms_topk": "candidates",
    "nms": "selection",
    "box_coder": "coder",
    "pooler": "pooling",
    "sampling_ratio": "samples",
    "position_sensitive": "sensitive",
    "num_levels": "maps",
    "finest_scale": "finest",
    "class_agnostic": "one_box",
}


class _Spec(Struct, frozen=True, rename=_STORED_KEYS):
    pass


Quad = tuple[float, float, float, float]
Stages = tuple[int, int, int, int]
Convention = Literal["aligned", "unaligned", "authors"]
"""Where pooling samples: as RoIAlign with or without half-pixel alignment, or as in Dai et al.'s own code."""

MIN_LONG_SIDE, MAX_LONG_SIDE = 32, 4096
"""The range of `InputSpec.long_side` that a user may select, in pixels."""

RESNET_DEPTHS: dict[int, Stages] = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class CanvasSpec(_Spec, frozen=True):
    """Padding of one color around the resized image. It is normalized with the image, unlike other padding."""

    fill: tuple[float, float, float]
    """RGB, from 0 to 255."""
    min_size: tuple[int, int] = (0, 0)
    """Width and height."""
    square: bool = False
    margin: int = 0
    """The minimum total padding along each axis, in pixels."""
    size_divisor: int = 1
    centered: bool = False
    """Whether the image is at the center, instead of at the top left."""
    bounds_boxes: bool = False
    """Whether boxes are clipped to the canvas, instead of to the image."""

    def compute_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the canvas's width and height for a resized image of `width` x `height` pixels."""
        width, height = max(width + self.margin, self.min_size[0]), max(height + self.margin, self.min_size[1])
        side = max(width, height) if self.square else 0
        return compute_padded_size(max(width, side), max(height, side), self.size_divisor)


class InputSpec(_Spec, frozen=True):
    """How an image is resized, padded and normalized."""

    long_side: int = 640
    pad_to: int = 32
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    reduced_decode: bool = True
    """Whether a JPEG may be decoded at a fraction of its size, and Pillow's filter may be approximated."""
    short_side: int | None = None
    """If set, an image is resized to the largest size within both `long_side` and `short_side`."""
    resize: Literal["pillow", "opencv"] = "pillow"
    """Both are bilinear, but only Pillow's antialiases when it downscales."""
    fixed_size: tuple[int, int] | None = None
    """If set, every image is resized to this width and height, whatever its aspect ratio."""
    upscale: bool = True
    """If false, an image within `long_side` keeps its size."""
    canvas: CanvasSpec | None = None

    def __post_init__(self) -> None:
        if self.fixed_size is not None:
            force_setattr(self, "long_side", max(self.fixed_size))

    def with_long_side(self, pixels: int) -> "InputSpec":
        """Return this spec with `long_side` set to `pixels`, and every other size scaled in proportion."""

        def scale(length: int) -> int:
            return length and max(1, round(length * pixels / self.long_side))

        size, canvas = self.fixed_size, self.canvas
        return replace(
            self,
            long_side=pixels,
            short_side=self.short_side and scale(self.short_side),
            fixed_size=size and (scale(size[0]), scale(size[1])),
            canvas=canvas and replace(canvas, min_size=tuple(map(scale, canvas.min_size))),
        )

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        if self.fixed_size is not None:
            return self.fixed_size
        if not self.upscale and max(width, height) <= self.long_side:
            return width, height
        if self.short_side is None:
            resized = [round(side * self.long_side / max(width, height)) for side in (width, height)]
        else:
            # MMDetection's rule, including its order of rounding.
            factor = min(self.long_side / max(width, height), self.short_side / min(width, height))
            resized = [int(side * factor + 0.5) for side in (width, height)]
        return max(1, resized[0]), max(1, resized[1])

    def compute_padded_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the model's input, for a resized image of `width` x `height` pixels."""
        size = (width, height) if self.canvas is None else self.canvas.compute_size(width, height)
        return compute_padded_size(*size, self.pad_to)

    def compute_resize(self, width: int, height: int) -> ResizeTransform:
        """Return the transform for an image of `width` x `height` pixels."""
        size, origin = self._compute_resized_size(width, height), (0, 0)
        if self.canvas is not None and self.canvas.centered:
            canvas_width, canvas_height = self.canvas.compute_size(*size)
            origin = canvas_width // 2 - size[0] // 2, canvas_height // 2 - size[1] // 2
        return ResizeTransform((width, height), size, self.compute_padded_size(*size), origin)

    def compute_largest_resize(self, aspect_width: int, aspect_height: int) -> ResizeTransform:
        """Return the transform for a large image whose aspect ratio is `aspect_width` to `aspect_height`."""
        return self.compute_resize(aspect_width * self.long_side, aspect_height * self.long_side)


class ResNetSpec(_Spec, frozen=True, tag="resnet"):
    width: int = 64
    depths: Stages = (3, 4, 6, 3)
    bottleneck: bool = True
    stem_width: int | None = None
    """None means `width`."""
    groups: int = 1
    group_width: int = 4
    """ResNeXt's channels per group in the first stage, if `groups` is above 1."""
    strides: Stages = (1, 2, 2, 2)
    dilations: Stages = (1, 1, 1, 1)
    stride_first: bool = False
    """Caffe's style: a bottleneck strides in its first convolution, not in its 3 x 3."""
    deformable: Stages = (0, 0, 0, 0)
    """How many of each stage's last 3 x 3 layers are deformable."""
    offset_groups: int = 1
    modulated: bool = False
    dilate_both: bool = True
    """Whether both of a basic block's layers are dilated. MMDetection dilates only the first."""
    norm_groups: int | None = None
    """The groups of each group norm. None means batch norms, which are folded into the convolutions."""
    context_widths: Stages = (0, 0, 0, 0)
    """The hidden width of the global context block in each bottleneck of a stage, or 0 for none."""


class CspBlockSpec(_Spec, frozen=True):
    """The blocks of a cross stage partial (CSP) network."""

    variant: Literal["darknet", "cspnext"]
    """YOLOX's or RTMDet's."""
    depthwise: bool = False
    expand_ratio: float = 0.5
    channel_attention: bool = False


class CspBackboneSpec(_Spec, frozen=True, tag="csp"):
    block: CspBlockSpec
    stem_width: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    spp_kernels: tuple[int, ...] = (5, 9, 13)
    """The window sides of the last stage's SPP block: odd, and ascending."""


class FpnSpec(_Spec, frozen=True, tag="fpn"):
    width: int = 256
    first_stage: int = 0
    levels: int = 5
    extra: Literal["subsample", "on_input", "on_lateral", "on_output"] = "subsample"
    """The source of the levels that are coarser than the backbone's last stage."""
    relu_between_extras: bool = False
    norm_groups: int | None = None
    """The groups of the group norm after each convolution, or None for no norm."""
    dyhead_depth: int = 0
    """The number of DyHead blocks after the pyramid."""


class PafpnSpec(_Spec, frozen=True, tag="pafpn"):
    block: CspBlockSpec
    width: int
    first_stage: int
    depth: int


class DeconvNeckSpec(_Spec, frozen=True, tag="deconv"):
    """CenterNet's neck, which doubles the resolution of the backbone's last feature map once for each width."""

    widths: tuple[int, ...]
    deformable: bool


class ChannelMapperSpec(_Spec, frozen=True, tag="mapper"):
    width: int
    first_stage: int
    levels: int
    norm_groups: int | None
    kernel: int = 1


class ReductionSpec(_Spec, frozen=True, tag="reduction"):
    """The papers' neck: the RPN reads the third stage, and the RoI head reads a 1 x 1 convolution of the fourth."""

    width: int


class DetrSpec(_Spec, frozen=True, tag="detr"):
    width: int = 256
    heads: int = 8
    hidden: int = 2048
    layers: int = 6
    queries: int = 100


class DeformableDetrSpec(_Spec, frozen=True, tag="deformable_detr"):
    """Deformable DETR and DINO. The neck's width is the transformer's."""

    heads: int
    points: int
    """For each head and level."""
    encoder_layers: int
    encoder_hidden: int
    decoder_layers: int
    decoder_hidden: int
    queries: int
    max_detections: int
    query_source: Literal["learned", "two_stage", "dino"]
    refine_boxes: bool
    position_offset: float = -0.5
    position_temperature: float = 10000.0


class BoxCoderSpec(_Spec, frozen=True):
    """Raw outputs times `stds`, plus `means`, are a box's dx, dy, dw and dh."""

    stds: Quad = (1.0, 1.0, 1.0, 1.0)
    means: Quad = (0.0, 0.0, 0.0, 0.0)


class AnchorSpec(_Spec, frozen=True):
    scales: tuple[float, ...]
    """Side lengths, in strides."""
    ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    """Height over width."""
    center_offset: float = 0.0
    """In strides, from a cell's corner."""


class SoftNmsSpec(_Spec, frozen=True):
    method: Literal["naive", "linear", "gaussian"] = "linear"
    sigma: float = 0.5
    min_score: float = 1e-3
    """A detection whose score decays below this is removed."""


class NmsSpec(_Spec, frozen=True):
    """NMS, and the filters before it. Each comparison is strict."""

    max_detections: int
    iou_threshold: float
    score_threshold: float = 0.0
    min_box_size: float | None = None
    soft: SoftNmsSpec | None = None


class RpnSpec(_Spec, frozen=True, tag="rpn"):
    width: int
    anchors: AnchorSpec
    pre_nms_topk: int
    """For each level."""
    nms: NmsSpec
    box_coder: BoxCoderSpec = BoxCoderSpec()


class DenseSpec(_Spec, frozen=True, tag="dense"):
    """ATSS, or with `distance_bins`, GFL."""

    width: int
    depth: int
    norm_groups: int
    anchors: AnchorSpec
    pre_nms_topk: int
    nms: NmsSpec
    box_coder: BoxCoderSpec = BoxCoderSpec()
    distance_bins: int | None = None
    predictor_kernel: int = 3


class TowerSpec(_Spec, frozen=True):
    """A stack of 3 x 3 convolutions that every pyramid level shares."""

    width: int
    depth: int
    norm_groups: int | None
    deformable: tuple[int, ...] = ()
    """The indices of the layers that are modulated deformable convolutions."""
    offset_groups: int = 1


class TowerHeadSpec(_Spec, frozen=True):
    tower: TowerSpec
    pre_nms_topk: int
    """For each level."""
    nms: NmsSpec


class FcosSpec(TowerHeadSpec, frozen=True, tag="fcos"):
    distances_in_strides: bool = False
    """Whether distances are predicted in strides. Otherwise their logarithms are, in pixels."""
    centerness_on_box_tower: bool = False


class VfNetSpec(TowerHeadSpec, frozen=True, tag="vfnet"):
    distance_units: tuple[float, ...]
    """For each level, in pixels."""
    center_offset: float = 0.0


class RepPointsSpec(TowerHeadSpec, frozen=True, tag="reppoints"):
    point_width: int
    transform: Literal["moment", "minmax", "partial_minmax"]
    """How a set of points becomes a box."""
    initial_side: float = 0.0
    """The side of the square grid that the points start on, in cells."""
    on_grid: bool = False
    """Whether the points stay on a 3 x 3 grid over a regressed box."""


class ToodSpec(TowerHeadSpec, frozen=True, tag="tood"):
    anchors: AnchorSpec
    box_coder: BoxCoderSpec | None = None
    """None means that the head predicts distances from an anchor's center."""


class FoveaSpec(TowerHeadSpec, frozen=True, tag="fovea"):
    distance_units: tuple[float, ...]
    """For each level, in pixels."""
    alignment_groups: int = 0
    """The offset groups of the feature alignment layer, or 0 for no alignment."""


class CspHeadSpec(_Spec, frozen=True):
    width: int
    depth: int
    depthwise: bool
    nms: NmsSpec


class YoloxSpec(CspHeadSpec, frozen=True, tag="yolox"):
    pass


class RtmDetSpec(CspHeadSpec, frozen=True, tag="rtmdet"):
    pre_nms_topk: int
    predictor_kernel: int = 1
    exponential_distances: bool = False
    has_objectness: bool = False
    center_offset: float = 0.0


class CenterNetSpec(_Spec, frozen=True, tag="centernet"):
    width: int
    max_detections: int
    peak_kernel: int = 3
    """The side of the window in which a center must have the highest score."""


class RefinementHeadSpec(_Spec, frozen=True, tag="region"):
    width: int = 64
    bins: int = 8
    context: float = 1.5
    """The pooled region's size, as a multiple of the proposal's."""
    gamma: float = 0.1
    levels: tuple[int, ...] = (4, 2, 1)


class RoiPoolerSpec(_Spec, frozen=True, tag="grid"):
    """RoI pooling into `bins` x `bins`, plain or deformable."""

    bins: int = 7
    sampling_ratio: int = 0
    """Samples along each side of a bin. 0 means one for each cell that the side spans."""
    convention: Convention = "aligned"
    position_sensitive: bool = False
    """R-FCN's position-sensitive pooling, which scores a region with no layer after it."""
    deformable: bool = False
    modulated: bool = False
    hidden: tuple[int, ...] = ()
    """The hidden widths of the offset MLP. The modulation MLP has only the first."""
    gamma: float = 0.1
    num_levels: int = 1
    """How many of the neck's levels are pooled from, finest first."""
    finest_scale: float = 56.0
    """A region uses the next level each time that its side length doubles this one, in pixels."""


class PyramidPoolerSpec(_Spec, frozen=True, tag="pyramid"):
    levels: tuple[int, ...] = (6, 3, 2, 1)


class StageSpec(_Spec, frozen=True):
    hidden: tuple[int, ...] = (1024, 1024)
    box_coder: BoxCoderSpec = BoxCoderSpec((0.1, 0.1, 0.2, 0.2))
    class_agnostic: bool = False
    """One box for all classes, instead of one for each."""


class SemanticBranchSpec(_Spec, frozen=True):
    """HTC's semantic branch, whose pooled features are added to those of each stage."""

    depth: int
    level: int
    """The pyramid level whose resolution it has."""
    pooler: RoiPoolerSpec


class CascadeHeadSpec(_Spec, frozen=True, tag="box"):
    """Pools and scores each proposal. Several stages are a cascade."""

    pooler: RoiPoolerSpec | PyramidPoolerSpec
    stages: tuple[StageSpec, ...]
    nms: NmsSpec
    semantic: SemanticBranchSpec | None = None


BackboneSpec = ResNetSpec | CspBackboneSpec
NeckSpec = FpnSpec | ReductionSpec | PafpnSpec | DeconvNeckSpec | ChannelMapperSpec
PyramidHeadSpec = DenseSpec | FcosSpec | VfNetSpec | RepPointsSpec | ToodSpec | FoveaSpec
ProposalGeneratorSpec = (
    DetrSpec | RpnSpec | PyramidHeadSpec | YoloxSpec | RtmDetSpec | CenterNetSpec | DeformableDetrSpec
)

_FAMILY_NAMES: dict[type, str] = {
    DetrSpec: "default",
    FcosSpec: "FCOS",
    VfNetSpec: "VFNet",
    RepPointsSpec: "RepPoints",
    ToodSpec: "TOOD",
    FoveaSpec: "FoveaBox",
    YoloxSpec: "YOLOX",
    RtmDetSpec: "RTMDet",
    CenterNetSpec: "CenterNet",
}


class DetectorSpec(_Spec, frozen=True):
    name: str
    labels: tuple[str, ...]
    """Names by label id."""
    threshold: float = 0.7
    input: InputSpec = InputSpec()
    backbone: BackboneSpec | None = ResNetSpec()
    """None, as are the other parts, for a user's own module."""
    proposal_generator: ProposalGeneratorSpec | None = DetrSpec()
    roi_head: RefinementHeadSpec | CascadeHeadSpec | None = RefinementHeadSpec()
    neck: NeckSpec | None = None
    """None gives the backbone's last feature map to the RPN and the RoI head. DETR has its own neck."""

    @property
    def family(self) -> str:
        match self.proposal_generator, self.roi_head:
            case DeformableDetrSpec(query_source=source), _:
                return "DINO" if source == "dino" else "Deformable DETR"
            case DenseSpec(), _ if isinstance(self.neck, FpnSpec) and self.neck.dyhead_depth:
                return "DyHead"
            case DenseSpec(distance_bins=bins), _:
                return "ATSS" if bins is None else "GFL"
            case _, CascadeHeadSpec(pooler=PyramidPoolerSpec()):
                return "SPP-net"
            case _, CascadeHeadSpec(pooler=RoiPoolerSpec(position_sensitive=True)):
                return "R-FCN"
            case _, CascadeHeadSpec(semantic=SemanticBranchSpec()):
                return "HTC"
            case _, CascadeHeadSpec(stages=stages):
                return "Cascade R-CNN" if len(stages) > 1 else "Faster R-CNN"
        return _FAMILY_NAMES.get(type(self.proposal_generator), "custom")
