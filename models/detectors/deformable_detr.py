"""Deformable DETR and DINO: a transformer whose attention samples a few points of each feature level."""

import torch
from torch import Tensor, nn

from deformserve.models.boxes import (
    attach_raw_predictions,
    clip,
    convert_to_corners,
    sample_raw_predictions,
    select_topk_padded,
    take,
)
from deformserve.models.detector import Detector
from deformserve.models.geometry import AttentionGeometry
from deformserve.models.layers.attention import FeedForward
from deformserve.models.layers.convs import list_plain_convs
from deformserve.models.layers.deform_attention import DeformableAttention
from deformserve.models.necks.channel_mapper import ChannelMapper
from deformserve.models.outputs import build_output_schema
from deformserve.models.spec import ChannelMapperSpec, DeformableDetrSpec, DetectorSpec
from deformserve.models.transformers.deformable_decoder import DeformableDecoder
from deformserve.models.transformers.deformable_encoder import DeformableEncoder, compute_level_sizes
from deformserve.models.transformers.queries import DinoQueries, LearnedQueries, TwoStageQueries


def _build_query_source(spec: DeformableDetrSpec, width: int, class_count: int) -> nn.Module:
    if spec.query_source == "dino":
        return DinoQueries(spec, width, class_count)
    return LearnedQueries(spec, width) if spec.query_source == "learned" else TwoStageQueries(spec, width)


class DeformableDetr(Detector):
    strides: Tensor

    def __init__(self, spec: DetectorSpec) -> None:
        super().__init__(spec)
        neck, detr = spec.neck, spec.proposal_generator
        assert isinstance(neck, ChannelMapperSpec) and isinstance(detr, DeformableDetrSpec)
        self.class_count, self.max_detections = len(spec.labels), detr.max_detections
        self.has_learned_queries = detr.query_source == "learned"
        self.neck = ChannelMapper(neck, self.backbone.channels)
        self.encoder = DeformableEncoder(detr, neck.width, neck.levels)
        self.query_source = _build_query_source(detr, neck.width, self.class_count)
        self.decoder = DeformableDecoder(detr, neck.width, neck.levels, self.class_count)
        strides = [field.stride for field in self.backbone.receptive_fields[neck.first_stage :]]
        strides += [strides[-1] << index + 1 for index in range(neck.levels - len(strides))]
        self.register_buffer("strides", torch.tensor(strides).float(), persistent=False)
        layer_names = tuple(f"decoder.layers.{index}" for index in range(detr.decoder_layers))
        # Rounding error can change which proposals and detections rank highest, as it changes what NMS selects.
        schema = build_output_schema(
            self.backbone.list_deformable_layers(),
            uses_nms=True,
            has_raw_predictions=True,
            attention=AttentionGeometry(layer_names, tuple(strides)),
        )
        self.declare_outputs(schema)

    def predict(self, pixels: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        feature_maps, image_bounds = self.extract_features(pixels, sizes, outputs)
        levels = self.neck(feature_maps)
        memory, cell_scales = self.encoder(levels)
        logits, boxes, points, weights = self.decoder(self.query_source(memory, levels), memory, levels, cell_scales)
        top_logits, flat_indices = select_topk_padded(logits.flatten(1), self.max_detections)
        query_indices = flat_indices // self.class_count
        boxes = take(boxes, query_indices)
        outputs["boxes"] = clip(convert_to_corners(boxes[:, :, :2], boxes[:, :, 2:]) * image_bounds, image_bounds)
        outputs["scores"] = top_logits.sigmoid() + (logits - logits).flatten(1).sum(1, keepdim=True)
        outputs["labels"] = flat_indices - query_indices * self.class_count
        outputs["counts"] = (outputs["scores"] > 0).sum(1)
        # A point is reported at the center of the receptive field that it reads, as a convolution's points are.
        cells = take(points, query_indices).transpose(3, 4).flatten(4, 5) * compute_level_sizes(levels)[:, None] - 0.5
        outputs["attention.points"] = cells * self.strides[:, None, None]
        outputs["attention.weights"] = take(weights, query_indices).transpose(3, 4).flatten(4, 5)
        samples = sample_raw_predictions(memory.float(), 127)
        # A query that is selected from the memory has no fixed index at which two runtimes could be compared.
        if self.has_learned_queries:
            samples = torch.cat([samples, sample_raw_predictions(logits, 7)], 1)
        return attach_raw_predictions(outputs, samples)

    def list_quantized_layers(self) -> list[nn.Module]:
        """The decoder's queries are few, so only its projections of the memory gain from int8."""
        layers = self.backbone.list_quantized_layers() + list_plain_convs(self.neck)
        layers += [module.value_proj for module in self.modules() if isinstance(module, DeformableAttention)]
        for module in self.encoder.modules():
            if isinstance(module, DeformableAttention):
                layers.append(module.output_proj)
            elif isinstance(module, FeedForward):
                layers += [module.linear1, module.linear2]
        return layers
