"""The output schema: what a detector declares about its outputs. Export, the parity check and the service read it."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from deformserve.models.geometry import AttentionGeometry, DeformableLayer, SppGeometry

INPUT_NAMES = ("pixels", "sizes")

BinLayout = Literal["grid", "pyramid"]
"""A grid has regular and shifted bins. A pyramid's cells never move, so it has only regular ones."""
ToleranceClass = Literal[
    "boxes", "scores", "labels", "counts", "bins", "points", "levels", "offsets", "masks", "witness"
]
"""Outputs of one class share an error measure and a limit in the parity check, and one row in its report."""


class OutputSpec(Struct, frozen=True):
    """One output tensor, whose first axis is the batch."""

    name: str
    scope: Literal["detection", "image"]
    """A per-detection output has the detection index as its second axis."""
    required_for: Literal["detections", "sampling", "parity"]
    """Every request, the requests for sampling points and bins, or only the parity check."""
    tolerance_class: ToleranceClass


BOXES = OutputSpec("boxes", "detection", "detections", "boxes")
"""fp32 [N, K, 4] as x1, y1, x2, y2 in input pixels."""
SCORES = OutputSpec("scores", "detection", "detections", "scores")
"""fp32 [N, K]."""
LABELS = OutputSpec("labels", "detection", "detections", "labels")
"""int64 [N, K]."""
COUNTS = OutputSpec("counts", "image", "detections", "counts")
"""int64 [N]: the number of valid detections. They come first, in any order."""
REGULAR_BINS = OutputSpec("bins.regular", "detection", "sampling", "bins")
"""fp32 [N, K, rows, columns, 4] in input pixels."""
SHIFTED_BINS = OutputSpec("bins.shifted", "detection", "sampling", "bins")
"""The same bins, moved by their offsets."""
LEVELS = OutputSpec("levels", "detection", "sampling", "levels")
"""int64 [N, K]: the feature pyramid level that produced each detection."""
UNITS = OutputSpec("units", "detection", "sampling", "points")
"""fp32 [N, K, 2] in input pixels: the cell that predicted each detection."""
BOX_POINTS = OutputSpec("box_points", "detection", "sampling", "points")
"""fp32 [N, K, P, 2] in input pixels: the points that determine each box."""
ATTENTION_POINTS = OutputSpec("attention.points", "detection", "sampling", "points")
"""fp32 [N, K, decoder layers, levels, heads * points, 2] in input pixels."""
ATTENTION_WEIGHTS = OutputSpec("attention.weights", "detection", "sampling", "masks")
"""fp32 [N, K, decoder layers, levels, heads * points]. One head's weights in one layer sum to 1."""
RAW_PREDICTIONS = OutputSpec("witness", "image", "parity", "witness")
"""fp32 [N, W]: a sample of the predictions before any threshold or NMS."""

DETECTION_OUTPUTS = (BOXES, SCORES, LABELS, COUNTS)


class OutputSchema(Struct, frozen=True):
    """A detector's outputs, and the geometry that interprets them."""

    outputs: tuple[OutputSpec, ...]
    """In the order in which an exported model returns them."""
    uses_nms: bool
    """Whether rounding error can change which detections are selected."""
    layers: tuple[DeformableLayer, ...] = ()
    """Each layer's input derives from the previous layer's output, unless there are `predecessors`."""
    trace_starts: tuple[int, ...] = ()
    """For each feature pyramid level, the index of the last layer that it depends on, or -1 for none."""
    bins: BinLayout | None = None
    pyramid: tuple[int, ...] = ()
    """The levels of spatial pyramid pooling, over the region itself or over a grid's shifted bins."""
    predecessors: tuple[int, ...] = ()
    """For each layer, the index of the layer that its input derives from, or -1 for none."""
    attention: AttentionGeometry | None = None
    spp: SppGeometry | None = None

    @property
    def names(self) -> list[str]:
        return [output.name for output in self.outputs]

    def list_traced_layers(self, start_index: int) -> list[DeformableLayer]:
        """Return the layer at `start_index` and its predecessors, last layer first."""
        layers = []
        while start_index >= 0:
            layers.append(self.layers[start_index])
            start_index = self.predecessors[start_index] if self.predecessors else start_index - 1
        return layers


def build_output_schema(
    layers: Sequence[DeformableLayer] = (),
    *,
    uses_nms: bool,
    trace_starts: Sequence[int] = (),
    bins: BinLayout | None = None,
    pyramid: Sequence[int] = (),
    has_raw_predictions: bool = False,
    predecessors: Sequence[int] = (),
    has_units: bool = False,
    has_box_points: bool = False,
    attention: AttentionGeometry | None = None,
    spp: SppGeometry | None = None,
) -> OutputSchema:
    """Return a schema with the detection outputs, and the standard outputs that the arguments imply.

    Args:
        layers: each adds its offsets [N, 2 * groups * taps, H, W] and any modulation [N, groups * taps, H, W].
        trace_starts: if not empty, adds `LEVELS`.
        bins: adds `REGULAR_BINS`, and for a grid `SHIFTED_BINS`.
        has_raw_predictions: adds `RAW_PREDICTIONS`.
        has_units: adds `UNITS`.
        has_box_points: adds `BOX_POINTS`.
        attention: adds `ATTENTION_POINTS` and `ATTENTION_WEIGHTS`.
    """
    optional_outputs = {
        REGULAR_BINS: bins is not None,
        SHIFTED_BINS: bins == "grid",
        LEVELS: bool(trace_starts),
        RAW_PREDICTIONS: has_raw_predictions,
        UNITS: has_units,
        BOX_POINTS: has_box_points,
        ATTENTION_POINTS: attention is not None,
        ATTENTION_WEIGHTS: attention is not None,
    }
    outputs = [*DETECTION_OUTPUTS, *(output for output, is_present in optional_outputs.items() if is_present)]
    for layer in layers:
        outputs.append(OutputSpec(layer.offset_output, "image", "sampling", "offsets"))
        if layer.modulated:
            outputs.append(OutputSpec(layer.modulation_output, "image", "sampling", "masks"))
    return OutputSchema(
        tuple(outputs), uses_nms, tuple(layers), tuple(trace_starts), bins, tuple(pyramid),
        tuple(predecessors), attention, spp,
    )  # fmt: skip
