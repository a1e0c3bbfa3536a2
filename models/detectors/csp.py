"""YOLOX and RTMDet: a CSP backbone with an SPP block, a path aggregation neck, and a dense head."""

from torch import Tensor, nn

from deformserve.models.boxes import attach_raw_predictions
from deformserve.models.dense_heads.csp import RtmDetHead, YoloxHead
from deformserve.models.detector import Detector
from deformserve.models.geometry import SppGeometry
from deformserve.models.layers.convs import list_plain_convs
from deformserve.models.necks.build import FeatureInfo
from deformserve.models.necks.pafpn import Pafpn
from deformserve.models.outputs import build_output_schema
from deformserve.models.spec import CspBackboneSpec, DetectorSpec, PafpnSpec, RtmDetSpec, YoloxSpec


class CspDetector(Detector):
    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        backbone, neck, head = spec.backbone, spec.neck, spec.proposal_generator
        assert isinstance(backbone, CspBackboneSpec) and isinstance(neck, PafpnSpec)
        assert isinstance(head, YoloxSpec | RtmDetSpec)
        fields, class_count = self.backbone.receptive_fields[neck.first_stage :], len(spec.labels)
        self.neck, features = Pafpn(neck, self.backbone.channels), FeatureInfo(neck.width, [f.stride for f in fields])
        self.dense_head = (
            YoloxHead(head, features, class_count)
            if isinstance(head, YoloxSpec)
            else RtmDetHead(head, features, class_count)
        )
        schema = build_output_schema(
            uses_nms=True,
            trace_starts=[-1] * len(fields),
            has_raw_predictions=True,
            has_units=True,
            spp=SppGeometry(fields[-1], backbone.spp_kernels),
        )
        self.declare_outputs(schema)

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, image_bounds = self.extract_features(pixels, sizes, outputs)
        return attach_raw_predictions(outputs, self.dense_head(self.neck(feature_maps), image_bounds, outputs))

    def list_quantized_layers(self) -> list[nn.Module]:
        return self.backbone.list_quantized_layers() + list_plain_convs(self.neck, self.dense_head)
