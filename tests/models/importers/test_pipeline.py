"""The conversion of a test pipeline, and the canvas that a model pads its input with."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.load import convert_config
from deformserve.models.normalise import Normalise
from deformserve.models.preprocessing.padding import pad_images
from deformserve.models.spec import CanvasSpec, InputSpec
from tests.support.mmdetection import build_config, copy_config_with, format_config
from tests.support.zoo import load_case

CONFIG = build_config()
DATASET = CONFIG["test_dataloader"]["dataset"]


def convert_to_spec(config):
    return convert_config(config, "model", {}, prefer_config_labels=True)[0]


def replace_steps(*steps):
    return copy_config_with(CONFIG, "test_dataloader.dataset.pipeline", [{"type": "LoadImageFromFile"}, *steps])


def test_wrapped_datasets_and_scoped_types_give_the_same_spec():
    wrapper = {"type": "ConcatDataset", "datasets": [DATASET, {"type": "RepeatDataset", "dataset": DATASET}]}
    text = format_config(copy_config_with(CONFIG, "test_dataloader.dataset", wrapper))
    exec(text.replace("'type': '", "'type': 'mmdet."), scoped_config := {})
    assert convert_to_spec(scoped_config) == convert_to_spec(CONFIG)


def test_wrapped_datasets_with_different_pipelines_are_rejected():
    other_dataset = replace_steps({"type": "Resize", "scale": (64, 32)})["test_dataloader"]["dataset"]
    wrapper = {"type": "ConcatDataset", "datasets": [DATASET, other_dataset]}
    with pytest.raises(CheckpointError, match=r"datasets\[0\].pipeline and .*datasets\[1\].pipeline differ"):
        convert_to_spec(copy_config_with(CONFIG, "test_dataloader.dataset", wrapper))


@pytest.mark.parametrize(
    ("keep_ratio", "pad", "expected_resized_size", "expected_padded_size"),
    [
        (False, None, (120, 60), (128, 64)),
        (True, {"size": (160, 96)}, (90, 60), (160, 96)),
        (True, {"pad_to_square": True}, (90, 60), (96, 96)),
        (True, {"size_divisor": 64}, (90, 60), (128, 64)),
    ],
)
def test_pipeline_defines_the_resized_and_padded_sizes(keep_ratio, pad, expected_resized_size, expected_padded_size):
    steps = [
        {"type": "Resize", "scale": (120, 60), "keep_ratio": keep_ratio},
        *([{"type": "Pad"} | pad] if pad else []),
    ]
    transform = convert_to_spec(replace_steps(*steps)).input.compute_resize(300, 200)
    assert (transform.resized_size, transform.padded_size) == (expected_resized_size, expected_padded_size)


@pytest.mark.parametrize(("pad_val", "expected"), [(9, (9, 9, 9)), (9.0, (0, 0, 9)), ({"img": (1, 2, 3)}, (3, 2, 1))])
def test_pad_value_becomes_the_rgb_color_that_opencv_fills_with(pad_val, expected):
    config = replace_steps({"type": "Resize", "scale": (64, 64)}, {"type": "Pad", "size": (96, 96), "pad_val": pad_val})
    assert convert_to_spec(config).input.canvas.fill == expected


def test_pipeline_with_no_resize_downscales_only_an_image_over_the_limit():
    spec = load_case("centernet").spec.input
    assert spec.compute_resize(1920, 1080).resized_size == (1920, 1080)
    assert spec.compute_resize(4096, 3000).resized_size == (2048, 1500)


def test_centered_padding_is_rejected_for_a_family_that_keeps_the_border():
    pad = {"type": "RandomCenterCropPad", "mean": [0, 0, 0], "to_rgb": True, "test_mode": True, "test_pad_add_pix": 1}
    with pytest.raises(CheckpointError, match="only for CenterNet"):
        convert_to_spec(replace_steps(pad))


def test_set_long_side_scales_the_canvas_that_the_model_fills():
    detector = load_case("rtmdet")
    detector.set_long_side(320)
    assert detector.spec.input.canvas.min_size == (320, 320)
    assert detector.normalize.compute_bounds(torch.tensor([[5, 9]])).tolist() == [[[320] * 4]]


SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(SIZES, SIZES, st.booleans(), st.integers(0, 1), st.sampled_from([1, 5, 8]), st.booleans())
def test_normalise_pastes_the_image_on_its_canvas(size, min_size, square, margin, size_divisor, centered):
    canvas = CanvasSpec((10, 120, 240), min_size, square, margin, size_divisor, centered)
    spec = InputSpec(pad_to=4, upscale=False, canvas=canvas)
    transform, image = spec.compute_resize(*size), np.random.default_rng(0).integers(0, 256, (*size[::-1], 3))
    (left, top), (width, height) = transform.canvas_origin, canvas.compute_size(*size)
    pasted = np.full((height, width, 3), canvas.fill)
    pasted[top : top + size[1], left : left + size[0]] = image
    expected = np.zeros((*transform.padded_size[::-1], 3))
    expected[:height, :width] = (pasted / 255 - spec.mean) / spec.std
    pixels, sizes = pad_images([image], transform.padded_size)
    pixels[0, size[1] :] = pixels[0, :, size[0] :] = 77
    actual = Normalise(spec)(torch.from_numpy(pixels), torch.from_numpy(sizes))
    np.testing.assert_allclose(actual[0].permute(1, 2, 0), expected, atol=1e-5)
