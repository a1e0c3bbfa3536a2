"""The default detector: DETR's published weights, and the neck and head that ship in this package."""

import json
import re
from importlib.resources import files

from safetensors.torch import load, load_file

from deformserve.models.backbones.resnet import ResNet
from deformserve.models.checkpoint import build_from_state_dict
from deformserve.models.detector import Detector
from deformserve.models.importers.hub import DETR
from deformserve.models.importers.weights import WeightLoader, load_resnet_weights
from deformserve.models.spec import DetectorSpec, ResNetSpec

_BACKBONE_PREFIX = "model.backbone.conv_encoder.model."
# Applied in order to each state_dict key of the transformer.
_KEY_RENAMES = {
    r"^model\.": "",
    r"decoder\.layernorm": "norm",
    r"layers\.": "",
    r"_attn_layer_norm": "_attn.norm",
    r"encoder_attn": "cross_attn",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "ffn.linear1",
    r"fc2": "ffn.linear2",
    r"final_layer_norm": "ffn.norm",
    r"input_projection": "input_proj",
    r"query_position_embeddings\.weight": "query_embed",
    r"class_labels_classifier": "cls_score",
    r"bbox_predictor\.2": "bbox_pred.4",
    r"bbox_predictor\.1": "bbox_pred.2",
    r"bbox_predictor\.0": "bbox_pred.0",
}


def _convert_transformer_key(key: str) -> str:
    for pattern, replacement in _KEY_RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return f"proposal_generator.{key}"


def load_default_detector() -> Detector:
    """Return the default detector. The first call downloads 167 MB into the Hugging Face cache."""
    label_names = json.loads(DETR.fetch_file("config.json").read_bytes())["id2label"]
    spec = DetectorSpec("default", tuple(label_names[str(label_id)] for label_id in range(len(label_names))))
    detr_weights = load_file(DETR.fetch_file("model.safetensors"))
    transformer_weights = {
        _convert_transformer_key(key): tensor
        for key, tensor in detr_weights.items()
        if not key.startswith(_BACKBONE_PREFIX)
    }
    head_weights = load((files("deformserve.models") / "weights" / "head.safetensors").read_bytes())
    load_resnet_weights(backbone := ResNet(ResNetSpec()), WeightLoader(detr_weights), _BACKBONE_PREFIX)
    return build_from_state_dict(spec, backbone.state_dict(prefix="backbone.") | transformer_weights | head_weights)
