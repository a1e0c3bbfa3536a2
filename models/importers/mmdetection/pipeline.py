"""Converts a config's test pipeline, which resizes, pads and normalizes an image."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from deformserve.models.errors import CheckpointError
from deformserve.models.geometry import compute_padded_size
from deformserve.models.importers.mmdetection import schema
from deformserve.models.importers.mmdetection.datasets import find_test_datasets, get_nested, is_version_3
from deformserve.models.importers.mmdetection.expressions import Config
from deformserve.models.importers.mmdetection.sections import (
    ConfigSection,
    PositiveFloat,
    PositiveInt,
    build_unsupported_error,
    parse_section,
    read_type_name,
    reject_unresolved,
    require_value,
)
from deformserve.models.spec import CanvasSpec, InputSpec

MAX_NATIVE_SIDE = 2048
"""In pixels. A pipeline with no resize would otherwise run the network on images of any size."""
# These do not modify the image at test time.
_NO_OP_STEPS = ("LoadAnnotations", "PackDetInputs", "ImageToTensor", "DefaultFormatBundle", "Collect")

Size = tuple[PositiveInt, PositiveInt]
Intensity = Annotated[float, Meta(ge=0, le=255)]
Color = tuple[Intensity, Intensity, Intensity]


class LoadImageFromFile(ConfigSection, frozen=True):
    type: Literal["LoadImageFromFile"]
    channel_order: Literal["bgr"] = "bgr"
    to_float32: bool = False


class Resize(ConfigSection, frozen=True):
    type: Literal["Resize"]
    scale: Size | None = None
    keep_ratio: bool = False
    backend: Literal["cv2", "pillow"] = "cv2"


class Normalize(ConfigSection, frozen=True):
    type: Literal["Normalize"]
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    to_rgb: bool = True


class PadValues(ConfigSection, frozen=True):
    img: int | Intensity | Color = 0
    masks: Any = None
    seg: Any = None


class Pad(ConfigSection, frozen=True):
    type: Literal["Pad"]
    size: Size | None = None
    size_divisor: PositiveInt | None = None
    pad_to_square: bool = False
    pad_val: PadValues | int | Intensity | Color = 0


class CenterPad(ConfigSection, frozen=True):
    type: Literal["RandomCenterCropPad"]
    mean: Color
    to_rgb: bool
    test_mode: bool
    test_pad_mode: tuple[Literal["logical_or", "size_divisor"], PositiveInt] = ("logical_or", 127)
    test_pad_add_pix: int = 0
    std: Any = None
    ratios: None = None
    border: None = None
    crop_size: None = None


class Preprocessing(NamedTuple):
    input_spec: InputSpec
    is_bgr: bool
    """Whether the weights expect BGR input. `input_spec` is in RGB order in both cases."""


def _parse_steps(steps: Any, key_path: str, annotation: Any, no_op_types: tuple[str, ...] = _NO_OP_STEPS) -> list[Any]:
    """Return `steps` as sections of `annotation`, without those of `no_op_types`."""
    if not isinstance(steps, list):
        reject_unresolved(steps)
        raise build_unsupported_error(key_path, steps, "expected a list of steps")
    return [
        parse_section(step, annotation, f"{key_path}[{index}]")
        for index, step in enumerate(steps)
        if not (isinstance(step, dict) and read_type_name(step) in no_op_types)
    ]


class MultiScaleFlipAug(ConfigSection, frozen=True):
    """In 2.x, it contains the steps after the first."""

    type: Literal["MultiScaleFlipAug"]
    transforms: Any
    img_scale: Size | tuple[Size, ...] | None = None
    scale_factor: float | None = None
    flip: bool = False

    def list_steps(self, key_path: str) -> list[Any]:
        """Return `transforms`, with the scale moved into their resize."""
        scales = self.img_scale if self.img_scale and isinstance(self.img_scale[0], tuple) else (self.img_scale,)
        if self.flip or len(scales) > 1 or self.scale_factor not in (None, 1):
            raise CheckpointError(
                f"{key_path}: MultiScaleFlipAug with a flip, a scale factor or several scales is test-time"
                " augmentation, which is not supported"
            )
        transforms = self.transforms
        if isinstance(transforms, list):
            # The default of `keep_ratio` differs from that of 3.x.
            transforms = [
                {"keep_ratio": True} | step if get_nested(step, "type") == "Resize" else step for step in transforms
            ]
        annotation, no_op_types = Resize | CenterPad | Pad | Normalize, (*_NO_OP_STEPS, "RandomFlip")
        steps = _parse_steps(transforms, f"{key_path}.transforms", annotation, no_op_types)
        if self.scale_factor:
            return [step for step in steps if not isinstance(step, Resize)]
        return [replace(step, scale=scales[0]) if isinstance(step, Resize) else step for step in steps]


def _convert_resize(resize: Resize | None, key_path: str) -> InputSpec:
    if resize is None:
        return InputSpec(MAX_NATIVE_SIDE, reduced_decode=False, upscale=False)
    if resize.scale is None:
        raise CheckpointError(f"{key_path}: the Resize step has no scale")
    spec = InputSpec(max(resize.scale), reduced_decode=False, resize="opencv" if resize.backend == "cv2" else "pillow")
    return replace(spec, short_side=min(resize.scale)) if resize.keep_ratio else replace(spec, fixed_size=resize.scale)


def _read_fill(pad: Pad, is_version_3: bool) -> Color:
    """Return the color that `pad` fills with, in the order of the image's channels."""
    value = pad.pad_val.img if isinstance(pad.pad_val, PadValues) else pad.pad_val
    if isinstance(value, tuple):
        return value
    # OpenCV applies a scalar to the first channel alone, and only 3.x repeats one, if it is an integer.
    return (value, value, value) if is_version_3 and isinstance(value, int) else (value, 0, 0)


def _convert_pad(pad: Pad, rgb_fill: Color, is_version_3: bool) -> CanvasSpec:
    width, height = (pad.size or (0, 0))[:: 1 if is_version_3 else -1]
    divisor = pad.size_divisor or 1
    return CanvasSpec(rgb_fill, (width, height), pad.pad_to_square, size_divisor=divisor, bounds_boxes=is_version_3)


def _convert_center_pad(pad: CenterPad, key_path: str) -> CanvasSpec:
    (mode, value), fill = pad.test_pad_mode, pad.mean if pad.to_rgb else pad.mean[::-1]
    require_value(f"{key_path}: RandomCenterCropPad.test_mode", pad.test_mode, True)
    if mode == "size_divisor":
        return CanvasSpec(fill, size_divisor=value, centered=True)
    if value & (value + 1) or pad.test_pad_add_pix != 1:
        raise CheckpointError(
            f"{key_path}: test_pad_mode={pad.test_pad_mode} with test_pad_add_pix={pad.test_pad_add_pix} is not"
            " supported: expected one less than a power of two, and 1"
        )
    return CanvasSpec(fill, margin=1, size_divisor=value + 1, centered=True)


def _apply_size_divisor(spec: InputSpec, divisor: int, size_multiple: int | None) -> InputSpec:
    """Return `spec` with the padding after normalization, to a multiple of `divisor`."""
    canvas = spec.canvas
    if size_multiple is None:
        if divisor > 1 or canvas is not None:
            raise CheckpointError("padding is not supported for this family: pad_size_divisor must be 1, with no Pad")
        return replace(spec, pad_to=1)
    if divisor % size_multiple == 0:
        return replace(spec, pad_to=divisor)
    if canvas is not None and canvas.size_divisor % size_multiple == 0 == canvas.size_divisor % divisor:
        return replace(spec, pad_to=canvas.size_divisor)
    # Any divisor gives a valid input if every image has the same size before it.
    sizes = {replace(spec, pad_to=1).compute_largest_resize(*ratio).padded_size for ratio in ((1, 1), (9, 1), (1, 9))}
    if len(sizes) == 1 and compute_padded_size(*(size := sizes.pop()), divisor) == compute_padded_size(
        *size, size_multiple
    ):
        return replace(spec, pad_to=size_multiple)
    raise build_unsupported_error("padding to a size_divisor", divisor, f"it must be a multiple of {size_multiple}")


def _convert_steps(
    steps: list[Any], preprocessor: schema.DataPreprocessor | None, size_multiple: int | None, key_path: str
) -> Preprocessing:
    """Convert a pipeline's parsed `steps`. In 3.x, `preprocessor` then normalizes and pads."""
    type_names, remaining = [step.type for step in steps], list(steps)

    def pop_step(step_class: Any) -> Any:
        return remaining.pop(0) if remaining and isinstance(remaining[0], step_class) else None

    load, resize, pad, normalize, last_pad = map(pop_step, (LoadImageFromFile, Resize, Pad | CenterPad, Normalize, Pad))
    if remaining or load is None or (pad and last_pad) or not (resize or isinstance(pad, CenterPad)):
        order = "LoadImageFromFile, Resize, Pad or RandomCenterCropPad, Normalize"
        raise build_unsupported_error(key_path, type_names, f"the steps must be {order}, with one pad at most")
    if resize is not None:
        require_value(f"{key_path}[0].to_float32", load.to_float32, False)
    divisor, normalize = 1, normalize or Normalize("Normalize", (0, 0, 0), (1, 1, 1), to_rgb=False)
    if preprocessor is not None:
        mean, std = preprocessor.mean or (0, 0, 0), preprocessor.std or (1, 1, 1)
        normalize = Normalize("Normalize", mean, std, preprocessor.bgr_to_rgb or preprocessor.rgb_to_bgr)
        divisor = preprocessor.pad_size_divisor
    mean, std = (values[:: 1 if normalize.to_rgb else -1] for values in (normalize.mean, normalize.std))
    canvas = None
    if isinstance(pad, CenterPad):
        canvas = _convert_center_pad(pad, key_path)
    elif pad is not None:
        canvas = _convert_pad(pad, _read_fill(pad, preprocessor is not None)[::-1], preprocessor is not None)
    elif last_pad is not None:
        require_value(f"{key_path}: pad_val after Normalize", _read_fill(last_pad, is_version_3=False), (0, 0, 0))
        divisor = last_pad.size_divisor or 1
        canvas = _convert_pad(last_pad, mean, is_version_3=False) if last_pad.size or last_pad.pad_to_square else None
    mean, std = (tuple(value / 255 for value in values) for values in (mean, std))
    spec = replace(_convert_resize(resize, key_path), mean=mean, std=std, canvas=canvas)
    return Preprocessing(_apply_size_divisor(spec, divisor, size_multiple), not normalize.to_rgb)


def convert_test_pipeline(
    config: Config, preprocessor: schema.DataPreprocessor | None, size_multiple: int | None
) -> Preprocessing:
    """Return the preprocessing that the test pipeline of `config` and, in 3.x, `preprocessor` define.

    Args:
        size_multiple: as in `Conversion`.
    """
    if is_version_3(config) and preprocessor is None:
        raise CheckpointError("the config has no model.data_preprocessor, which defines how images are normalized")
    results = {}
    for dataset_path, dataset in find_test_datasets(config).items():
        key_path, steps = f"{dataset_path}.pipeline", []
        step_classes = Resize | Pad | CenterPad if is_version_3(config) else MultiScaleFlipAug
        for step in _parse_steps(dataset["pipeline"], key_path, LoadImageFromFile | step_classes):
            steps += step.list_steps(key_path) if isinstance(step, MultiScaleFlipAug) else [step]
        results[_convert_steps(steps, preprocessor, size_multiple, key_path)] = key_path
    if len(results) > 1:
        raise CheckpointError(f"{' and '.join(results.values())} differ: pass --config with one test dataset")
    return next(iter(results))
