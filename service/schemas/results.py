"""The response of `POST /v1/detect`. Every coordinate is (x, y) in pixels of the oriented image."""

from typing import Literal

from msgspec import Struct

Point = tuple[float, float]
Box = tuple[float, float, float, float]
LegendId = Literal[
    "unit", "regular_grid", "weight", "regular_bins", "shifted_bins", "pooled_bins", "pyramid_level", "dilation",
    "box_points", "attention", "window",
]  # fmt: skip


class LayerSampling(Struct):
    """The sampling points of one deformable layer. `stride` is the stride of the layer's input.

    Taps are in row-major order, nine for each point of the previous entry in the list.
    """

    name: str
    stride: int
    effective_dilation: float
    regular: list[Point]
    points: list[Point]
    weights: list[float]


class Bins(Struct):
    """The bins of RoI pooling in row-major order, without and with offsets. An SPP-net's are its pyramid cells."""

    regular: list[Box]
    shifted: list[Box]


class PyramidLevel(Struct):
    """The `size` x `size` cells of one level of spatial pyramid pooling, in row-major order."""

    size: int
    cells: list[Box]


class Window(Struct):
    """The `kernel` x `kernel` cells whose maximum an SPP block takes."""

    kernel: int
    box: Box


class AttentionLevel(Struct):
    """The attention points on one feature level, head by head. A head's weights on all levels sum to 1."""

    stride: int
    points: list[Point]
    weights: list[float]


class AttentionLayer(Struct):
    """The deformable attention of one decoder layer, with its finest level first."""

    name: str
    levels: list[AttentionLevel]


class Sampling(Struct):
    """A unit traced back through the deformable layers, last layer first, and the region that was pooled.

    Fields that do not apply to the model are null or empty. `level` is the detection's feature pyramid level.
    `box_points` determine the box: RepPoints' point set, VFNet's star, or where TOOD reads each side. `attention` has
    the last decoder layer first.
    """

    unit: Point | None
    layers: list[LayerSampling]
    bins: Bins | None = None
    pyramid: list[PyramidLevel] = []
    level: int | None = None
    box_points: list[Point] = []
    windows: list[Window] = []
    attention: list[AttentionLayer] = []


class DilationMap(Struct):
    """Each unit's effective dilation in one layer. `values[row][column]` lies at `origin + (column, row) * step`."""

    layer: str
    origin: Point
    step: Point
    values: list[list[float]]


class LegendEntry(Struct, omit_defaults=True):
    """One row of an overlay's legend. `colors` are `#rrggbb`.

    A scale has evenly spaced colors from low to high, and `limits` labels its two ends. Other marks have one color.
    """

    id: LegendId
    mark: Literal["dot", "cross", "frame", "scale"]
    label: str
    colors: list[str]
    limits: tuple[str, str] | None = None


class Detection(Struct, omit_defaults=True):
    """An object, with its box as x1, y1, x2, y2."""

    label: str
    label_id: int
    score: float
    box: Box
    sampling: Sampling | None = None


class Result(Struct, omit_defaults=True):
    """One image's detections, by descending score.

    `pixels` are the traces from the requested pixels. `overlay_box` is the region that a zoomed overlay shows.
    `overlay_legend` is the legend that `legend=false` omits from the overlay.
    """

    name: str | None
    width: int
    height: int
    detections: list[Detection]
    pixels: list[Sampling] | None = None
    dilation: DilationMap | None = None
    overlay: bytes | None = None
    overlay_box: Box | None = None
    overlay_legend: list[LegendEntry] | None = None


class DetectResponse(Struct):
    """Results in the order of the request's images."""

    model: str
    digest: str
    results: list[Result]


class ErrorDetail(Struct):
    """`index`, from 0, and `name` identify the image that caused the error, and `parameter` the parameter."""

    code: str
    message: str
    index: int | None = None
    name: str | None = None
    parameter: str | None = None


class ErrorBody(Struct):
    error: ErrorDetail
