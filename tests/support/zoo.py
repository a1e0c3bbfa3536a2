"""One small model of each MMDetection family, with the detections that the real library gave for it.

`python -m benchmarks.zoo_fixtures` records them. Each weight is stored as a seed, a scale and a shift.
"""

import json
import lzma
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from deformserve.models.importers.load import load_detector
from tests.support.images import encode_image, make_image

RECORDING_PATH = Path(__file__).parents[1] / "stored" / "mmdetection.json.xz"
VERSION_3_CASES = [
    *("vfnet", "reppoints", "tood", "fcos", "foveabox", "centernet", "dyhead", "yolox", "rtmdet"),
    *("deformable-detr", "deformable-detr+two-stage", "dino", "htc"),
]
VERSION_2_CASES = ["vfnet+2.x", "centernet+2.x", "yolox+2.x", "deformable-detr+2.x"]
"""A case's name is its family, and optionally a plus sign and a variant."""


def make_textured_image(seed, size):
    """Return a PNG with noise, so that adjacent cells have distinct scores."""
    noise = np.random.RandomState(seed).randint(-30, 31, (size[1], size[0], 3))
    image = make_image(seed, size)
    image.frombytes((np.asarray(image) + noise).clip(0, 255).astype(np.uint8).tobytes())
    return encode_image(image)


ENCODED_IMAGES = [make_textured_image(0, (230, 160)), make_textured_image(1, (135, 201))]


def draw_samples(seed, shape):
    """Return standard normal samples. Unlike `default_rng`, this generator is the same in every NumPy release."""
    return np.asarray(np.random.RandomState(seed).standard_normal(shape))


@cache
def read_recording():
    """Return, for each case, its `config` text, its `tensors` by key, and its `results` for `ENCODED_IMAGES`."""
    return json.loads(lzma.decompress(RECORDING_PATH.read_bytes()))


def save_case_checkpoint(case, path):
    recording = read_recording()[case]
    state_dict = {
        key: torch.tensor(draw_samples(seed, shape) * scale + shift).float()
        for key, (shape, seed, scale, shift) in recording["tensors"].items()
    }
    torch.save({"meta": {"cfg": recording["config"]}, "state_dict": state_dict}, path)
    return path


def load_case(case):
    with tempfile.TemporaryDirectory() as directory:
        return load_detector(save_case_checkpoint(case, Path(directory, "model.pth")))
