"""Selects a config's family by the type of its model."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.convert_config import Conversion
from deformserve.models.importers.mmdetection.expressions import Config
from deformserve.models.importers.mmdetection.families import (
    centernet,
    csp,
    deformable_detr,
    deformable_detr_v2,
    single_stage,
    two_stage,
)
from deformserve.models.importers.mmdetection.sections import build_unsupported_error, parse_section, reject_unresolved

_CONVERTERS: dict[type[schema.Model], Callable[[Any, bool], Conversion]] = {
    two_stage.TwoStageModel: two_stage.convert_model,
    single_stage.SingleStageModel: single_stage.convert_model,
    centernet.CenterNetModel: centernet.convert_model,
    csp.YoloxModel: csp.convert_model,
    csp.RtmDetModel: csp.convert_model,
    deformable_detr.DeformableDetrModel: deformable_detr.convert_model,
}
_VERSION_2_CONVERTERS = {deformable_detr_v2.DeformableDetrModel: deformable_detr_v2.convert_model}
_VERSION_1_HEAD_OPTIONS = {"anchor_scales", "anchor_ratios", "anchor_strides", "target_stds"}


def convert_model(config: Config, is_version_3: bool) -> tuple[Conversion, schema.DataPreprocessor | None]:
    """Convert `config["model"]`, with the top-level `test_cfg` of early 2.x configs moved into it."""
    if (model := config.get("model")) is None:
        raise CheckpointError("the config has no `model`")
    if not isinstance(model, dict):
        reject_unresolved(model)
        raise build_unsupported_error("model", model)
    heads = [head for name in ("rpn_head", "bbox_head") if isinstance(head := model.get(name), dict)]
    if "bbox_roi_extractor" in model or any(_VERSION_1_HEAD_OPTIONS & head.keys() for head in heads):
        raise CheckpointError(
            "the config is in the format of MMDetection 1.x, which is not supported. Some checkpoints of the 2.0 zoo"
            " embed such a config: for those, pass the zoo's config file with --config"
        )
    model = model | {"test_cfg": model.get("test_cfg") or config.get("test_cfg")}
    converters = _CONVERTERS if is_version_3 else _VERSION_2_CONVERTERS | _CONVERTERS
    section = parse_section(model, reduce(operator.or_, converters), "model")
    return converters[type(section)](section, is_version_3), section.data_preprocessor
