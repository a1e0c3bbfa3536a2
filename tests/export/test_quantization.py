"""The selection of int8 layers."""

import re

from torch import nn

# The packaged calibration and the measured int8 AP are valid only for this selection.
INT8_LAYER_PATTERNS = [
    r"backbone\.stages\.\d\.\d\.(conv[123]|shortcut)",
    r"proposal_generator\.input_proj",
    r"proposal_generator\.(encoder|decoder)\.\d\.(self|cross)_attn\.(value|out)",
    r"proposal_generator\.(encoder|decoder)\.\d\.ffn\.linear[12]",
    r"neck\.from_c[234]",
    r"roi_head\.conv[12]",
]
FP32_LAYER_PATTERNS = [
    r"backbone\.stem",
    r"proposal_generator\.(encoder|decoder)\.\d\.(self|cross)_attn\.(query|key)",
    r"proposal_generator\.(cls_score|bbox_pred\.\d)",
    r"neck\.from_memory",
    r"neck\.blocks\.\d(\.offset)?",
    r"roi_head\.(query_proj|roi_proj|gate|offset|hidden|out)",
]


def select_matching_names(names, patterns):
    """Return the `names` that match one of `patterns`. Each pattern must match a name."""
    matches = {pattern: {name for name in names if re.fullmatch(pattern, name)} for pattern in patterns}
    assert [pattern for pattern in patterns if not matches[pattern]] == []
    return set().union(*matches.values())


def test_quantization_plan_of_default_architecture_selects_layers_by_rule(tiny_detector):
    names = {name for name, module in tiny_detector.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)}
    plan = tiny_detector.build_quantization_plan()
    assert plan.layers == select_matching_names(names, INT8_LAYER_PATTERNS)
    assert names - plan.layers == select_matching_names(names, FP32_LAYER_PATTERNS)
    assert plan.first_layer == "backbone.stages.0.0.conv1"
    blocks = [f"backbone.stages.{stage}.0" for stage in range(4)]
    assert plan.residual_layers == {f"{block}.conv3": f"{block}.shortcut" for block in blocks}
