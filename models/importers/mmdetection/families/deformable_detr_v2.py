"""Deformable DETR in the structure of 2.x, whose head contains the transformer."""

from typing import Literal

from deformserve.models.detector import Detector
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import Conversion
from deformserve.models.importers.mmdetection.families import deformable_detr as version_3
from deformserve.models.importers.mmdetection.sections import ConfigSection, PositiveInt
from deformserve.models.importers.weights import WeightLoader

_KEY_RENAMES = {
    r"^bbox_head\.(transformer\.|(?=query_embedding))": "",
    "^level_embeds": "level_embed",
    r"^reference_points\.": "reference_points_fc.",
    r"^enc_output\.": "memory_trans_fc.",
    r"^enc_output_norm\.": "memory_trans_norm.",
    r"^pos_trans\.": "pos_trans_fc.",
    r"\.attentions\.0\.": ".self_attn.",
    r"\.attentions\.1\.": ".cross_attn.",
    r"\.ffns\.0\.": ".ffn.",
}
Norm = Literal["norm"]
Ffn = Literal["ffn"]


class SelfAttention(version_3.SelfAttention, frozen=True):
    type: Literal["MultiheadAttention"]


class DeformableAttention(version_3.DeformableAttention, frozen=True, kw_only=True):
    type: Literal["MultiScaleDeformableAttention"]

    def upgrade(self) -> version_3.DeformableAttention:
        return version_3.DeformableAttention(
            self.num_levels, self.num_points, embed_dims=self.embed_dims, num_heads=self.num_heads
        )


class FeedForward(version_3.FeedForward, frozen=True):
    type: Literal["FFN"] = "FFN"


class Layer(ConfigSection, frozen=True, kw_only=True):
    type: Literal["BaseTransformerLayer", "DetrTransformerDecoderLayer"]
    feedforward_channels: PositiveInt | None = None
    ffn_cfgs: FeedForward = FeedForward()
    norm_cfg: version_3.LayerNorm = version_3.LayerNorm()

    def upgrade_ffn(self) -> version_3.FeedForward:
        return version_3.FeedForward(
            feedforward_channels=self.feedforward_channels or self.ffn_cfgs.feedforward_channels
        )


class EncoderLayer(Layer, frozen=True):
    attn_cfgs: DeformableAttention
    operation_order: tuple[Literal["self_attn"], Norm, Ffn, Norm]


class DecoderLayer(Layer, frozen=True):
    attn_cfgs: tuple[SelfAttention, DeformableAttention]
    operation_order: tuple[Literal["self_attn"], Norm, Literal["cross_attn"], Norm, Ffn, Norm]


class Encoder(ConfigSection, frozen=True):
    type: Literal["DetrTransformerEncoder"]
    num_layers: version_3.LayerCount
    transformerlayers: EncoderLayer


class Decoder(ConfigSection, frozen=True):
    type: Literal["DeformableDetrTransformerDecoder"]
    num_layers: version_3.LayerCount
    transformerlayers: DecoderLayer
    return_intermediate: bool = True


class Transformer(ConfigSection, frozen=True):
    type: Literal["DeformableDetrTransformer"]
    encoder: Encoder
    decoder: Decoder
    num_feature_levels: PositiveInt = 4
    two_stage_num_proposals: PositiveInt = 300
    as_two_stage: bool = False
    """The head overwrites it."""


class DetrHead(version_3.DetrHead, frozen=True, kw_only=True):
    transformer: Transformer
    positional_encoding: version_3.PositionalEncoding
    in_channels: PositiveInt
    num_query: PositiveInt = 100
    with_box_refine: bool = False
    as_two_stage: bool = False


class DeformableDetrModel(schema.Model, frozen=True):
    type: Literal["DeformableDETR"]
    backbone: schema.ResNet
    neck: version_3.ChannelMapper
    bbox_head: DetrHead
    test_cfg: version_3.DetrTestConfig


def convert_model(model: DeformableDetrModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    head, transformer = model.bbox_head, model.bbox_head.transformer
    encoder_layer, decoder_layer = transformer.encoder.transformerlayers, transformer.decoder.transformerlayers
    self_attention, cross_attention = decoder_layer.attn_cfgs
    encoder = version_3.EncoderLayer(encoder_layer.attn_cfgs.upgrade(), encoder_layer.upgrade_ffn())
    decoder = version_3.DecoderLayer(self_attention, cross_attention.upgrade(), decoder_layer.upgrade_ffn())
    upgraded_model = version_3.DeformableDetrModel(
        model.type,
        model.backbone,
        model.neck,
        version_3.Encoder(transformer.encoder.num_layers, encoder),
        version_3.Decoder(transformer.decoder.num_layers, decoder),
        head.positional_encoding,
        head,
        version_3.DetrTestConfig(model.test_cfg.max_per_img or head.num_query),
        transformer.two_stage_num_proposals if head.as_two_stage else head.num_query,
        transformer.num_feature_levels,
        head.with_box_refine,
        head.as_two_stage,
    )
    conversion = version_3.convert_model(upgraded_model, is_version_3)

    def load_weights(detector: Detector, weights: WeightLoader) -> None:
        weights.rename_keys(_KEY_RENAMES)
        conversion.load_weights(detector, weights)

    return conversion._replace(load_weights=load_weights)
