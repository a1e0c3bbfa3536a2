"""Deformable DETR and DINO, in the structure of 3.x."""

from functools import partial
from typing import Annotated, Literal

from msgspec import Meta
from torch import nn

from deformserve.models.detector import Detector
from deformserve.models.detectors.deformable_detr import DeformableDetr
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import (
    Conversion,
    convert_backbone,
    find_first_stage,
    get_norm_groups,
)
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveFloat,
    PositiveInt,
    require_value,
)
from deformserve.models.importers.mmdetection.weights import load_backbone_and_fpn, load_modules
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.spec import ChannelMapperSpec, DeformableDetrSpec

LayerCount = Annotated[int, Meta(ge=1, le=100)]


class Relu(ConfigSection, frozen=True):
    type: Literal["ReLU"] = "ReLU"


class LayerNorm(ConfigSection, frozen=True):
    type: Literal["LN"] = "LN"


class ChannelMapper(ConfigSection, frozen=True):
    type: Literal["ChannelMapper"]
    in_channels: tuple[PositiveInt, ...]
    out_channels: PositiveInt
    act_cfg: None
    kernel_size: Literal[1, 3, 5] = 3
    norm_cfg: schema.GroupNorm | None = None
    num_outs: PositiveInt | None = None


class SelfAttention(ConfigSection, frozen=True, kw_only=True):
    embed_dims: PositiveInt = 256
    num_heads: PositiveInt = 8
    batch_first: bool = True


class DeformableAttention(SelfAttention, frozen=True):
    num_levels: PositiveInt = 4
    num_points: PositiveInt = 4


class FeedForward(ConfigSection, frozen=True):
    embed_dims: PositiveInt = 256
    feedforward_channels: PositiveInt = 1024
    num_fcs: Literal[2] = 2
    act_cfg: Relu = Relu()


class EncoderLayer(ConfigSection, frozen=True):
    self_attn_cfg: DeformableAttention = DeformableAttention()
    ffn_cfg: FeedForward = FeedForward()
    norm_cfg: LayerNorm = LayerNorm()


class DecoderLayer(ConfigSection, frozen=True):
    self_attn_cfg: SelfAttention = SelfAttention()
    cross_attn_cfg: DeformableAttention = DeformableAttention()
    ffn_cfg: FeedForward = FeedForward()
    norm_cfg: LayerNorm = LayerNorm()


class Encoder(ConfigSection, frozen=True):
    num_layers: LayerCount
    layer_cfg: EncoderLayer


class Decoder(ConfigSection, frozen=True):
    num_layers: LayerCount
    layer_cfg: DecoderLayer
    post_norm_cfg: None = None
    return_intermediate: bool = True


class PositionalEncoding(ConfigSection, frozen=True):
    num_feats: PositiveInt
    normalize: bool = False
    offset: float = 0.0
    temperature: PositiveFloat = 10000
    type: Literal["SinePositionalEncoding"] = "SinePositionalEncoding"


class DetrHead(schema.Head, frozen=True):
    type: Literal["DeformableDETRHead", "DINOHead"]
    num_classes: PositiveInt
    loss_cls: schema.ClassificationLoss
    embed_dims: PositiveInt = 256
    num_reg_fcs: Literal[2] = 2


class DetrTestConfig(ConfigSection, frozen=True):
    max_per_img: PositiveInt | None = None


class DeformableDetrModel(schema.Model, frozen=True):
    type: Literal["DeformableDETR", "DINO"]
    backbone: schema.ResNet
    neck: ChannelMapper
    encoder: Encoder
    decoder: Decoder
    positional_encoding: PositionalEncoding
    bbox_head: DetrHead
    test_cfg: DetrTestConfig
    num_queries: PositiveInt = 100
    num_feature_levels: PositiveInt = 4
    with_box_refine: bool = False
    as_two_stage: bool = False


_FFN_RENAMES = {r"ffn\.linear1": "ffn.layers.0.0", r"ffn\.linear2": "ffn.layers.1", r"self_attn\.norm": "norms.0"}
_ENCODER_RENAMES = _FFN_RENAMES | {r"ffn\.norm": "norms.1"}
_DECODER_RENAMES = {
    r"^(decoder\.layers\.\d+\.self_attn)\.out$": r"\1.attn.out_proj",
    r"cross_attn\.norm": "norms.1",
    r"ffn\.norm": "norms.2",
    r"^decoder\.layers\.(\d+)\.bbox_pred": r"bbox_head.reg_branches.\1",
    r"ref_point_head\.0": "ref_point_head.layers.0",
    r"ref_point_head\.2": "ref_point_head.layers.1",
    **_FFN_RENAMES,
}
_QUERY_RENAMES = {
    "^reference_pred": "reference_points_fc",
    r"^selector\.projection": "memory_trans_fc",
    r"^selector\.norm": "memory_trans_norm",
    "^projection": "pos_trans_fc",
    "^norm": "pos_trans_norm",
}


def _split_attention_projections(weights: WeightLoader, prefix: str, width: int) -> None:
    for name, shape in (("weight", [3 * width, width]), ("bias", [3 * width])):
        parts = weights.pop_tensor(f"{prefix}.attn.in_proj_{name}", shape).chunk(3)
        for projection, part in zip(("query", "key", "value"), parts, strict=True):
            weights.add_tensor(f"{prefix}.{projection}.{name}", part)


def _load_weights(model: DeformableDetrModel, detector: Detector, weights: WeightLoader) -> None:
    assert isinstance(detector, DeformableDetr)
    load_backbone_and_fpn(detector, weights, model.backbone)
    load_modules(detector.neck, weights, "neck")
    detector.encoder.level_embed.copy_(weights.pop_tensor("level_embed", detector.encoder.level_embed.shape))
    load_modules(detector.encoder.layers, weights, "encoder.layers", _ENCODER_RENAMES)

    layer_count, width, class_count = model.decoder.num_layers, model.neck.out_channels, model.bbox_head.num_classes
    for index in range(layer_count):
        _split_attention_projections(weights, f"decoder.layers.{index}.self_attn", width)
    predictors = {
        rf"^{owner}\.{name}": f"bbox_head.{branches}.{index}"
        for owner, index in (("decoder", layer_count - 1), ("selector", layer_count))
        for name, branches in (("cls_score", "cls_branches"), ("bbox_pred", "reg_branches"))
    }
    load_modules(nn.ModuleDict({"decoder": detector.decoder}), weights, "", _DECODER_RENAMES | predictors)

    if model.as_two_stage and model.type != "DINO":
        # Only the first class ranks Deformable DETR's proposals.
        for name, shape in (("weight", [class_count, width]), ("bias", [class_count])):
            key = f"bbox_head.cls_branches.{layer_count}.{name}"
            weights.add_tensor(key, weights.pop_tensor(key, shape)[:1])
    for parameter in detector.query_source.parameters(recurse=False):
        parameter.copy_(weights.pop_tensor("query_embedding.weight", parameter.shape))
    layers = nn.ModuleDict(dict(detector.query_source.named_children()))
    load_modules(layers, weights, "", _QUERY_RENAMES | predictors)
    # The other layers' predictors, and the embedding of noised labels, serve only the training losses.
    unused_branches = ["cls_branches", *([] if model.with_box_refine else ["reg_branches"])]
    unused_prefixes = [f"bbox_head.{name}.{index}." for name in unused_branches for index in range(layer_count)]
    weights.discard_keys("dn_query_generator.", *unused_prefixes)


def _check_attention(model: DeformableDetrModel) -> None:
    encoder_attention, decoder_layer = model.encoder.layer_cfg.self_attn_cfg, model.decoder.layer_cfg
    key_path, width = "model.decoder.layer_cfg", model.neck.out_channels
    require_value("model.num_feature_levels", model.num_feature_levels, encoder_attention.num_levels)
    require_value(f"{key_path}.cross_attn_cfg", decoder_layer.cross_attn_cfg, encoder_attention)
    require_value(
        f"{key_path}.self_attn_cfg.num_heads", decoder_layer.self_attn_cfg.num_heads, encoder_attention.num_heads
    )
    require_value("model.positional_encoding.normalize", model.positional_encoding.normalize, True)
    require_value("model.positional_encoding.num_feats", model.positional_encoding.num_feats, width // 4 * 2)
    if width % encoder_attention.num_heads:
        raise CheckpointError(f"embed_dims ({width}) must be divisible by num_heads ({encoder_attention.num_heads})")


def convert_model(model: DeformableDetrModel, is_version_3: bool) -> Conversion:
    """Convert a config's `model`."""
    neck, first_stage = model.neck, find_first_stage(model.backbone.out_indices)
    _check_attention(model)
    require_value("model.neck.num_outs", max(neck.num_outs or 0, 4 - first_stage), model.num_feature_levels)
    require_value("model.bbox_head.loss_cls.use_sigmoid", model.bbox_head.loss_cls.is_sigmoid, True)
    if model.type == "DINO":
        require_value("model.as_two_stage", model.as_two_stage, True)
        require_value("model.with_box_refine", model.with_box_refine, True)
    attention, encoding = model.encoder.layer_cfg.self_attn_cfg, model.positional_encoding
    spec = DeformableDetrSpec(
        heads=attention.num_heads,
        points=attention.num_points,
        encoder_layers=model.encoder.num_layers,
        encoder_hidden=model.encoder.layer_cfg.ffn_cfg.feedforward_channels,
        decoder_layers=model.decoder.num_layers,
        decoder_hidden=model.decoder.layer_cfg.ffn_cfg.feedforward_channels,
        queries=model.num_queries,
        max_detections=model.test_cfg.max_per_img or model.num_queries,
        query_source="dino" if model.type == "DINO" else "two_stage" if model.as_two_stage else "learned",
        refine_boxes=model.with_box_refine,
        position_offset=encoding.offset,
        position_temperature=encoding.temperature,
    )
    norm_groups = get_norm_groups(neck.norm_cfg)
    mapper = ChannelMapperSpec(neck.out_channels, first_stage, model.num_feature_levels, norm_groups, neck.kernel_size)
    class_count, load_weights = model.bbox_head.num_classes, partial(_load_weights, model)
    return Conversion(convert_backbone(model.backbone), mapper, spec, class_count, load_weights, size_multiple=None)
