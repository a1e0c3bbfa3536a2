"""ATSS, GFL, FCOS, VFNet, RepPoints, TOOD, FoveaBox and DyHead: a head detects directly on a feature pyramid."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from deformserve.models.boxes import attach_raw_predictions
from deformserve.models.dense_heads.dense import DenseHead
from deformserve.models.dense_heads.fcos import FcosHead
from deformserve.models.dense_heads.fovea import FoveaHead
from deformserve.models.dense_heads.head import PyramidHead
from deformserve.models.dense_heads.reppoints import RepPointsHead
from deformserve.models.dense_heads.tood import ToodHead
from deformserve.models.dense_heads.vfnet import VfNetHead
from deformserve.models.detector import Detector
from deformserve.models.geometry import ReceptiveField
from deformserve.models.layers.shared_layers import LayerGraph
from deformserve.models.necks.build import FeatureInfo, build_neck, find_trace_starts
from deformserve.models.necks.dyhead import DyHeadBlock
from deformserve.models.outputs import build_output_schema
from deformserve.models.spec import (
    DenseSpec,
    DetectorSpec,
    FcosSpec,
    FoveaSpec,
    FpnSpec,
    RepPointsSpec,
    ToodSpec,
    VfNetSpec,
)

PYRAMID_HEADS: dict[type, Callable[[Any, FeatureInfo, int], PyramidHead]] = {
    DenseSpec: DenseHead,
    FcosSpec: FcosHead,
    VfNetSpec: VfNetHead,
    RepPointsSpec: RepPointsHead,
    ToodSpec: ToodHead,
    FoveaSpec: FoveaHead,
}
"""By the type of `spec.proposal_generator`."""


class SingleStageDetector(Detector):
    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        self.neck, features, _ = build_neck(spec.neck, self.backbone)
        dyhead_depth = spec.neck.dyhead_depth if isinstance(spec.neck, FpnSpec) else 0
        blocks = [DyHeadBlock(features.channels, f"blocks.{index}") for index in range(dyhead_depth)]
        self.dyhead = nn.ModuleList(blocks)
        head_spec = spec.proposal_generator
        self.dense_head = head = PYRAMID_HEADS[type(head_spec)](head_spec, features, len(spec.labels))

        # Every level depends on the backbone's last stage, through the top-down path.
        fields = [ReceptiveField(stride, size=self.backbone.receptive_fields[-1].size) for stride in features.strides]
        graph = LayerGraph(self.backbone.list_deformable_layers(), find_trace_starts(spec.neck, self.backbone), fields)
        graph.add_shared_layers("dyhead", [[block.describe_layer() for block in blocks]])
        graph.add_shared_layers("head", head.list_branches())
        has_units = len(graph.layers) > len(self.backbone.list_deformable_layers()) or head.has_box_points
        schema = build_output_schema(
            graph.layers,
            uses_nms=True,
            trace_starts=graph.trace_starts if has_units else find_trace_starts(spec.neck, self.backbone),
            has_raw_predictions=True,
            predecessors=graph.predecessors,
            has_units=has_units,
            has_box_points=head.has_box_points,
        )
        self.declare_outputs(schema)

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, image_bounds = self.extract_features(pixels, sizes, outputs)
        levels = self.neck(feature_maps)[0]
        for block in self.dyhead:
            levels = block(levels, outputs)
        return attach_raw_predictions(outputs, self.dense_head(levels, image_bounds, outputs))

    def list_quantized_layers(self) -> list[nn.Module]:
        return [layer for part in (self.backbone, self.neck, self.dense_head) for layer in part.list_quantized_layers()]
