"""CenterNet: a neck upsamples the backbone's last feature map, on which a head finds the centers of objects."""

from torch import Tensor, nn

from deformserve.models.boxes import attach_raw_predictions
from deformserve.models.dense_heads.centernet import CenterNetHead
from deformserve.models.detector import Detector
from deformserve.models.layers.convs import list_plain_convs
from deformserve.models.necks.deconv import DeconvNeck
from deformserve.models.outputs import build_output_schema
from deformserve.models.spec import CenterNetSpec, DeconvNeckSpec, DetectorSpec


class CenterNet(Detector):
    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        neck, head = spec.neck, spec.proposal_generator
        assert isinstance(neck, DeconvNeckSpec) and isinstance(head, CenterNetSpec)
        self.neck = DeconvNeck(neck, self.backbone.channels[-1], self.backbone.receptive_fields[-1])
        self.dense_head = CenterNetHead(head, neck.widths[-1], self.neck.stride, len(spec.labels))
        layers = self.backbone.list_deformable_layers() + self.neck.deformable_layers
        # Rounding error can change which cells are peaks, as it changes what NMS selects.
        self.declare_outputs(build_output_schema(layers, uses_nms=True, has_raw_predictions=True))

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, _ = self.extract_features(pixels, sizes, outputs)
        raw_predictions = self.dense_head(self.neck(feature_maps[-1], outputs), outputs)
        outputs["boxes"] = self.normalize.map_from_canvas(outputs["boxes"], sizes)
        return attach_raw_predictions(outputs, raw_predictions)

    def list_quantized_layers(self) -> list[nn.Module]:
        return self.backbone.list_quantized_layers() + list_plain_convs(self.neck, self.dense_head)
