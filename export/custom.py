"""Bundles a user's own PyTorch detector."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

from torch import nn

from deformserve.export.build import build_bundle
from deformserve.export.bundle import Manifest
from deformserve.export.runtime.backends import FORMATS, FormatName
from deformserve.models.detectors.custom import CustomDetector
from deformserve.models.spec import DetectorSpec, InputSpec


def bundle_module(
    module: nn.Module,
    folder: str | PathLike[str],
    labels: Sequence[str],
    *,
    name: str = "custom",
    threshold: float = 0.5,
    input: InputSpec = InputSpec(),  # noqa: B008  It is frozen.
    formats: Collection[FormatName] = tuple(FORMATS),
) -> Manifest:
    """Export a copy of `module` in fp32, with each `torchvision.ops.DeformConv2d` replaced by the plugin.

    Args:
        module: takes RGB uint8 pixels [N, H, W, 3] and each image's (height, width) [N, 2]. It returns boxes
            [N, K, 4] as x1, y1, x2, y2 in those pixels, scores [N, K], labels [N, K] and the counts [N] of valid
            detections, for a fixed K.
        folder: the output directory: new, empty or a bundle.
        labels: category names by label id.
        name: the model's name in the API.
        threshold: the default minimum score of a reported detection.
        input: how an image is resized and padded for the module.
        formats: the formats to export.

    Returns:
        The bundle's manifest.
    """
    spec = DetectorSpec(name, tuple(labels), threshold, input, backbone=None, proposal_generator=None, roi_head=None)
    return build_bundle(CustomDetector(module, spec), Path(folder), formats)
