"""Upgrades what earlier releases stored. No other module knows an earlier format.

It is in this package because checkpoints need it, and it imports no torch because the API process reads manifests.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from deformserve.models.geometry import DeformableLayer
from deformserve.models.outputs import build_output_schema

BUNDLE_FORMAT_VERSION = 6
CHECKPOINT_FORMAT_VERSION = 4
RESUME_FORMAT_VERSION = 2

# Applied in order to each state_dict key of checkpoint formats 1 and 2, and of resume format 1.
_KEY_RENAMES = {
    r"^trunk\.": "backbone.",
    r"^head\.": "roi_head.",
    r"^(neck\.blocks\.\d+)\.conv\.": r"\1.",
    r"^neck\.lateral\.": "neck.lateral_convs.",
    r"^neck\.smooth\.": "neck.output_convs.",
    r"^neck\.extras\.": "neck.extra_convs.",
    r"\.classify\.": ".cls_score.",
    r"\.locate\.": ".bbox_pred.",
    r"\.pooling\.masks\.": ".pooling.modulations.",
    r"\.pooling\.": ".pooler.",
    r"\.gains$": ".level_scales",
    r"\.slots$": ".query_embed",
    r"\.project\.": ".input_proj.",
    r"\.attend\.": ".self_attn.",
    r"\.recall\.": ".cross_attn.",
    r"\.feed\.": ".ffn.",
    r"\.widen\.": ".linear1.",
    r"\.narrow\.": ".linear2.",
    r"\.about\.": ".query_proj.",
    r"\.look\.": ".roi_proj.",
}
# The keys of `settings` in resume format 1.
_SETTING_RENAMES = {
    "trunk": "backbone",
    "size": "long_side",
    "plain": "disable_offsets",
    "batch": "batch_size",
    "rate": "learning_rate",
    "mirror": "horizontal_flip",
    "label file's digest": "annotations_digest",
}


class VersionHeader(msgspec.Struct, frozen=True):
    """The one field that every manifest and checkpoint header has."""

    format_version: int


def _migrate_format_1_spec(spec: dict[str, Any]) -> None:
    """Add the tags that format 1 lacks, as it had only one family."""
    spec["proposer"]["type"], spec["head"]["type"] = "detr", "region"


def _tag_backbone(spec: dict[str, Any]) -> None:
    """Add the tag that a backbone lacks in the formats whose only backbone was a ResNet."""
    if spec["trunk"] is not None:
        spec["trunk"]["type"] = "resnet"


def _migrate_state_dict[Value](state_dict: Mapping[str, Value], *, is_single_stage: bool) -> dict[str, Value]:
    """Return `state_dict` with `_KEY_RENAMES` applied."""
    renames = _KEY_RENAMES | {r"^proposer\.": "dense_head." if is_single_stage else "proposal_generator."}
    migrated = {}
    for key, value in state_dict.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        migrated[key] = value
    return migrated


def migrate_checkpoint[Value](header: dict[str, Any], state_dict: dict[str, Value]) -> dict[str, Value]:
    """Upgrade a checkpoint's decoded `header` in place, and return its `state_dict` with the current keys."""
    if header["format_version"] == 1:
        _migrate_format_1_spec(header["spec"])
    if header["format_version"] <= 3:
        _tag_backbone(header["spec"])
    if header["format_version"] <= 2:
        return _migrate_state_dict(state_dict, is_single_stage=header["spec"]["head"] is None)
    return state_dict


def migrate_resume_file(content: dict[str, Any]) -> dict[str, Any]:
    """Return the decoded `content` of a resume file in the current format. Format 1 has no `format_version`."""
    if "format_version" in content:
        return content
    settings = {_SETTING_RENAMES.get(name, name): value for name, value in content["settings"].items()}
    optimizer_state = content["optimiser"]
    for group in optimizer_state["param_groups"]:
        group["initial_lr"] = settings["learning_rate"] * group.pop("pace")
    return {
        "format_version": RESUME_FORMAT_VERSION,
        "settings": settings,
        # Releases before 0.3 lack this key. They kept every listed category, and ignored rotations.
        "normalize_labels": not content.get("verbatim_labels", True),
        "trainer_state": {
            "step": content["step"],
            "model_state": _migrate_state_dict(content["weights"], is_single_stage=False),
            "optimizer_state": optimizer_state,
        },
    }


def _migrate_match_rates(artifacts: list[dict[str, Any]]) -> None:
    """Set `checked_precisions` from `agreement`: the fraction of fp32's detections that int8 reproduced."""
    match_rates = [artifact.get("agreement") for artifact in artifacts if "int8" in artifact["precisions"]]
    # Only the default detector had int8 with no match rate. The accuracy of its precisions is known.
    is_default_detector = match_rates == [None]
    is_int8_checked = all(match_rate is None or match_rate >= 0.98 for match_rate in match_rates)
    checked = {"int8": is_int8_checked, "fp16": is_default_detector}
    for artifact in artifacts:
        artifact["checked_precisions"] = [precision for precision in artifact["precisions"] if checked.get(precision)]


def migrate_manifest(manifest: dict[str, Any]) -> None:
    """Upgrade a bundle's decoded `manifest` in place. It keeps its `format_version`."""
    if manifest["format_version"] == 1:
        _migrate_format_1_spec(spec := manifest["spec"])
        manifest["anatomy"] = {"layers": manifest.pop("layers"), "bins": "grid", "pyramid": spec["head"]["levels"]}
        for artifact in manifest["graphs"]:
            # Format 1 did not limit the sums of adjacent int8 weights, so they can overflow without VNNI.
            artifact.setdefault("may_saturate", True)
    if manifest["format_version"] <= 3:
        manifest["graphs"] += manifest.pop("on_request", [])
        anatomy = manifest.pop("anatomy")
        bins, has_raw_predictions = anatomy.get("bins"), anatomy.get("witnessed", False)
        schema = build_output_schema(
            msgspec.convert(anatomy.get("layers", []), list[DeformableLayer]),
            # Only the default detector, which has no NMS, had bins and no raw predictions.
            uses_nms=has_raw_predictions or bins is None,
            trace_starts=anatomy.get("trace_starts", ()),
            bins=bins,
            pyramid=anatomy.get("pyramid", ()),
            has_raw_predictions=has_raw_predictions,
        )
        manifest["output_schema"] = msgspec.to_builtins(schema)
    if manifest["format_version"] <= 4:
        _migrate_match_rates(manifest["graphs"])
        for artifact in manifest["graphs"]:
            if artifact["runtime"] == "onnx":
                # These graphs pass empty and inverted bins to RoiAlign, for which OpenVINO returns NaN or crashes.
                artifact["excluded_backends"] = ["openvino"]
    if manifest["format_version"] <= 5:
        _tag_backbone(manifest["spec"])
