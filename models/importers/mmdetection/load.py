"""Builds a detector that reproduces an MMDetection checkpoint's outputs."""

from collections.abc import Callable
from pathlib import Path

import torch

from deformserve.models.detector import Detector
from deformserve.models.detectors.architectures import build_detector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.config import parse_embedded_config, read_config
from deformserve.models.importers.mmdetection.datasets import is_version_3, read_labels
from deformserve.models.importers.mmdetection.expressions import Config
from deformserve.models.importers.mmdetection.families.table import convert_model
from deformserve.models.importers.mmdetection.pipeline import convert_test_pipeline
from deformserve.models.importers.mmdetection.raw_checkpoint import RawCheckpoint, read_raw_checkpoint
from deformserve.models.importers.weights import WeightLoader
from deformserve.models.spec import CenterNetSpec, DetectorSpec

# The default of MMDetection's demo scripts.
_DEFAULT_SCORE_THRESHOLD = 0.3


def convert_config(
    config: Config, name: str, meta: Config, *, prefer_config_labels: bool
) -> tuple[DetectorSpec, Callable[[Detector, WeightLoader], None]]:
    """Return the spec that `config` describes, and a function that loads its detector from a state dict.

    Args:
        meta: the checkpoint's metadata, which can name the classes.
    """
    model, preprocessor = convert_model(config, is_version_3(config))
    input_spec, is_bgr = convert_test_pipeline(config, preprocessor, model.size_multiple)
    if input_spec.canvas and input_spec.canvas.centered and not isinstance(model.proposal_generator, CenterNetSpec):
        raise CheckpointError("RandomCenterCropPad is supported only for CenterNet, whose head removes the border")
    labels = read_labels(config, meta, model.class_count, prefer_config=prefer_config_labels)

    @torch.no_grad()
    def load_weights(detector: Detector, weights: WeightLoader) -> None:
        model.load_weights(detector, weights)
        weights.check_unexpected_keys()
        if is_bgr:
            detector.backbone.stem.weight.copy_(detector.backbone.stem.weight.flip(1))

    parts = model.backbone, model.proposal_generator, model.roi_head, model.neck
    return DetectorSpec(name, labels, _DEFAULT_SCORE_THRESHOLD, input_spec, *parts), load_weights


def _convert_checkpoint(checkpoint: RawCheckpoint, name: str, config_path: Path | None) -> Detector:
    top_level_modules = {key.partition(".")[0] for key in checkpoint.state_dict}
    if {"rpn_head", "bbox_head"} <= top_level_modules:
        raise CheckpointError("it is from MMDetection 1.x, which is not supported: its bbox_head is outside roi_head")
    if config_path is not None:
        config = read_config(config_path)
    elif isinstance(config_text := checkpoint.meta.get("cfg") or checkpoint.meta.get("config"), str):
        config = parse_embedded_config(config_text)
    else:
        raise CheckpointError("it contains weights, but no spec or config that describes them: pass --config")

    spec, load_weights = convert_config(config, name, checkpoint.meta, prefer_config_labels=config_path is not None)
    try:
        detector = build_detector(spec)
    except ValueError as error:
        raise CheckpointError(f"the config's channel counts are inconsistent: {error}") from error
    load_weights(detector, WeightLoader(checkpoint.state_dict))
    return detector.eval().requires_grad_(False)


def load_mmdetection_checkpoint(path: Path, config_path: Path | None = None) -> Detector:
    """Return the detector in the checkpoint `path`. The file `config_path` overrides its embedded config.

    Raises:
        CheckpointError: if the file is unreadable, or has a module, option or weight that is not supported.
    """
    try:
        return _convert_checkpoint(read_raw_checkpoint(path), path.stem, config_path)
    except CheckpointError as error:
        raise CheckpointError(f"cannot import {path}: {error}") from error
    except RecursionError:
        raise CheckpointError(f"cannot import {path}: the config is nested too deeply") from None
