"""Validates a config's dicts against typed sections. A rejection names the part, and lists the supported values."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import fields

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.expressions import UnresolvedExpression

PositiveInt = Annotated[int, Meta(ge=1, le=100_000)]
PositiveFloat = Annotated[float, Meta(gt=0)]

# Unless a section declares them, these and the losses do not affect the detected boxes.
_IGNORED_OPTIONS = {
    *("init_cfg", "pretrained", "train_cfg", "frozen_stages", "norm_eval", "with_cp", "zero_init_residual"),
    *("requires_grad", "im2col_step", "no_norm_on_lateral", "reg_decoded_bbox", "stage_loss_weights", "_scope_"),
    *("class_weight", "reduction", "alpha", "beta", "gamma", "iou_weighted", "activated", "initial_loss_cls"),
    *("mask_head", "mask_roi_extractor", "mask_thr_binary", "pad_mask", "mask_pad_value", "pad_seg", "seg_pad_value"),
    *("max_num", "nms_across_levels", "split_thr", "use_torchvision", "output_channels", "batch_augments"),
    *("boxtype2tensor", "non_blocking", "backend_args", "file_client_args", "flip_direction", "ignore_empty"),
    *("momentum", "inplace", "dropout", "ffn_drop", "ffn_dropout", "attn_drop", "proj_drop", "num_cp", "dn_cfg"),
    *("center_sampling", "center_sample_radius", "regress_ranges", "scale_ranges", "sigma", "sync_num_pos"),
    *("gradient_mul", "moment_mul", "use_vfl", "sync_cls_avg_factor", "zero_init_offset", "interleaved"),
    *("mask_info_flow", "seg_scale_factor", "ignore_label", "input_size", "size_multiplier", "random_size_range"),
    *("random_size_interval", "share_conv"),
    # A DETR writes these into its head's section when it is built, and a config saved afterwards has them.
    *("as_two_stage", "share_pred_layer", "num_pred_layer"),
    # A convolution with a norm gets a bias if the checkpoint has one.
    *("conv_bias", "bias"),
}
# Unless a section declares them, these are supported only with this value.
_FIXED_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["conv_cfg", "act_cfg", "plugins", "shared_head", "base_sizes", "centers", "scale_factor"]),
    **dict.fromkeys(["deep_stem", "avg_down", "with_avg_pool", "add_ctr_clamp", "class_agnostic"], False),
    **dict.fromkeys(["to_float32", "flip", "pad_to_square"], False),
    **dict.fromkeys(["scale_major", "clip_border", "bbox_clip_border", "with_cls", "with_reg"], True),
    "upsample_cfg": {"mode": "nearest"},
    "pool_mode": "avg",
    "num_convs": 1,
    "pred_kernel_size": 3,
    "cls_predictor_cfg": None,
    "arch_ovewrite": None,
    "padding_mode": "constant",
    "pad_value": 0,
    "pad_val": 0,
    "color_type": "color",
    "imdecode_backend": "cv2",
    "backend": "cv2",
    "interpolation": "bilinear",
}
_RENAMED_OPTIONS = {
    "deformable_groups": "deform_groups",
    "out_size": "output_size",
    "sample_num": "sampling_ratio",
    "iou_thr": "iou_threshold",
    "nms_post": "max_per_img",
}


class ConfigSection(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """One dict of a config. The field names of a subclass are MMDetection's keys."""


def build_unsupported_error(key_path: str, value: object, reason: str = "") -> CheckpointError:
    """Return the error for the unsupported `value` of the option at `key_path`, such as `model.neck.type`."""
    return CheckpointError(f"{key_path}={value!r} is not supported{reason and ': '}{reason}")


def require_value(key_path: str, actual: object, expected: object) -> None:
    """Raise `CheckpointError` unless the option at `key_path` has the value `expected`."""
    if actual != expected:
        raise build_unsupported_error(key_path, actual, f"expected {expected!r}")


def reject_unresolved(value: Any) -> None:
    """Raise the error of the first unresolved expression in `value`, at any depth."""
    if isinstance(value, UnresolvedExpression):
        raise value.build_error()
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        reject_unresolved(item)


def read_type_name(section: dict[str, Any]) -> Any:
    """Return the `type` of `section` without MMDetection's scope prefix, or None if it has none."""
    reject_unresolved(type_name := section.get("type"))
    return type_name.removeprefix("mmdet.") if isinstance(type_name, str) else type_name


def list_type_names(section_class: type[ConfigSection]) -> list[str]:
    """Return the values that `type` may have in `section_class`."""
    return [name for field in fields(section_class) if field.name == "type" for name in get_args(field.type)]


def build_type_error(key_path: str, type_name: object, supported_names: list[str]) -> CheckpointError:
    """Return the error for the module at `key_path`, whose type is not one of `supported_names`."""
    reason = f"the supported types are {', '.join(supported_names)}"
    if str(type_name).startswith("Legacy"):
        reason = "it marks a model from MMDetection 1.x"
    return build_unsupported_error(f"{key_path}.type", type_name, reason)


def _parse_dict(value: dict[str, Any], section_classes: list[type[ConfigSection]], key_path: str) -> ConfigSection:
    # If a config has both names of an option, the current name takes precedence.
    options = {_RENAMED_OPTIONS[key]: item for key, item in value.items() if key in _RENAMED_OPTIONS}
    options |= {key: item for key, item in value.items() if key not in _RENAMED_OPTIONS}
    section_class = section_classes[0]
    if "type" in options and (names := [name for cls in section_classes for name in list_type_names(cls)]):
        if (type_name := read_type_name(options)) not in names:
            raise build_type_error(key_path, type_name, names)
        options["type"] = type_name
        section_class = next(cls for cls in section_classes if type_name in list_type_names(cls))
    declared = {field.name: field for field in fields(section_class)}
    # Declared options come first, so that an error names an unknown module, and not an option that only it needs.
    arguments = {
        name: parse_section(item, declared[name].type, f"{key_path}.{name}")
        for name, item in options.items()
        if name in declared
    }
    for key, item in options.items():
        if key in declared or key in _IGNORED_OPTIONS or str(key).startswith("loss_"):
            continue
        if key not in _FIXED_OPTIONS:
            raise CheckpointError(f"{key_path}: unsupported option `{key}`; the options are {', '.join(declared)}")
        reject_unresolved(item)
        require_value(f"{key_path}.{key}", item, _FIXED_OPTIONS[key])
    if missing := [name for name, field in declared.items() if field.required and name not in arguments]:
        raise CheckpointError(f"{key_path}: missing option `{missing[0]}`")
    return section_class(**arguments)


def parse_section(value: Any, annotation: Any, key_path: str) -> Any:
    """Validate the config's `value`, and convert it to the type `annotation`.

    Args:
        key_path: the location of `value` in the config, for error messages.

    Raises:
        CheckpointError: naming the first module or option that is unsupported, missing or of the wrong type.
    """
    if annotation is Any:
        return value
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    section_classes = [member for member in members if isinstance(member, type) and issubclass(member, ConfigSection)]
    if isinstance(value, dict) and section_classes:
        return _parse_dict(value, section_classes, key_path)
    if isinstance(value, list | tuple):
        for item_types in (get_args(member) for member in members if get_origin(member) is tuple):
            if len(item_types := item_types[:1] * len(value) if ... in item_types else item_types) == len(value):
                return tuple(
                    parse_section(item, item_types[index], f"{key_path}[{index}]") for index, item in enumerate(value)
                )
    reject_unresolved(value)
    reasons = []
    for member in members:
        if member in section_classes:
            reasons.append(f"a dict of type {' or '.join(list_type_names(member))}".removesuffix(" of type "))
            continue
        try:
            return msgspec.convert(value, member)
        except msgspec.ValidationError as error:
            is_enumerated = get_origin(member) is Literal or member is NoneType
            expectation = str(error).removeprefix("Expected ").partition(", got")[0]
            reasons += map(repr, get_args(member) or [None]) if is_enumerated else [expectation]
    raise build_unsupported_error(key_path, value, f"expected {' or '.join(reasons)}")
