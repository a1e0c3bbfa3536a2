"""Loads the modules that several families share from an MMDetection state dict."""

import re
from collections.abc import Mapping

from torch import nn

from deformserve.models.detector import Detector
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.weights import WeightLoader, load_resnet_weights
from deformserve.models.layers.convs import ConvNorm
from deformserve.models.necks.fpn import Fpn


def load_modules(
    root: nn.Module,
    weights: WeightLoader,
    prefix: str,
    renames: Mapping[str, str] | None = None,
    epsilon: float | None = None,
) -> None:
    """Load every layer of `root` from the keys under `prefix`.

    Args:
        renames: regular expressions and their replacements, which map a layer's name in `root` to MMDetection's.
        epsilon: if set, each `ConvNorm` and transposed convolution has a batch norm with this `eps`, to fold in.
    """
    loaded: set[nn.Module] = set()
    for name, layer in root.named_modules():
        if layer in loaded or not list(layer.parameters(recurse=False)):
            continue
        for pattern, replacement in (renames or {}).items():
            name = re.sub(pattern, replacement, name)
        key = f"{prefix}.{name}".strip(".")
        if not isinstance(layer, ConvNorm | nn.ConvTranspose2d):
            weights.load_module(layer, key)
        elif f"{key}.weight" in weights:
            weights.load_conv(layer, key)
        else:
            weights.load_conv(layer, f"{key}.conv", f"{key}.{'gn' if epsilon is None else 'bn'}", epsilon)
        loaded.update(layer.modules())


def load_backbone_and_fpn(
    detector: Detector, weights: WeightLoader, backbone: schema.ResNet, prefix: str = "neck"
) -> None:
    """Load the ResNet of `detector` and, if it has one, its FPN from the keys under `prefix`."""
    epsilon = backbone.norm_cfg.eps if isinstance(backbone.norm_cfg, schema.BatchNorm) else None
    load_resnet_weights(detector.backbone, weights, "backbone.", epsilon)
    if isinstance(neck := detector.neck, Fpn):
        load_modules(neck.lateral_convs, weights, f"{prefix}.lateral_convs")
        load_modules(neck.output_convs + neck.extra_convs, weights, f"{prefix}.fpn_convs")
