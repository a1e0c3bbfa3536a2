"""Records MMDetection's detections for `tests/support/zoo.py`: `python -m benchmarks.zoo_fixtures PYTHON3 PYTHON2`.

The interpreters are those of environments with mmdet 3.3.0 and 2.28.2.
"""

import json
import lzma
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.zoo import find_config_directory, run_mmdetection
from benchmarks.zoo_sampling import sample_config
from tests.support import zoo
from tests.support.mmdetection import format_config

# Text that a case's config must contain, so that it has the parts that distinguish its family.
_REQUIRED_OPTIONS = {
    "vfnet": ["'dcn_on_last_conv': True", "'num_outs': 3"],
    "reppoints": ["'moment'", "'use_grid_points': False", "'num_outs': 3"],
    "tood": ["'num_dcn': 1", "'num_outs': 3"],
    "fcos": ["'dcn_on_last_conv': True", "'soft_nms'", "'linear'", "'num_outs': 3"],
    "foveabox": ["'with_deform': True", "'deform_groups': 4", "'score_thr': 0.01", "'num_outs': 3"],
    "centernet": ["'use_dcn': True", "[16, 12, 8]"],
    "dyhead": ["'num_blocks': 1", "'num_outs': 3"],
    "yolox": ["'P5'", "[5, 9, 13]", "0.167", "'keep_ratio': True", "'type': 'nms'"],
    "rtmdet": [
        "'P5'",
        "'channel_attention': True",
        "'share_conv': True",
        "'exp_on_reg': True",
        "0.167",
        "'type': 'nms'",
    ],
    "deformable-detr": ["'as_two_stage': False", "'with_box_refine': False", "'keep_ratio': True"],
    "deformable-detr+two-stage": ["'as_two_stage': True", "'with_box_refine': True", "'num_layers': 2"],
    "deformable-detr+2.x": ["'as_two_stage': True", "'num_layers': 2"],
    "dino": ["'num_layers': 2", "'num_layers': 1", "'keep_ratio': True"],
    "htc": ["'ContextBlock'", "'RoIAlign'", "'keep_ratio': False"],
}


def _find_config_text(config_directory, case):
    family = case.partition("+")[0]
    for seed in range(100_000):
        text = format_config(sample_config(config_directory, family, seed, depths=[50 if family == "htc" else 18]))
        is_complete = all(option in text for option in _REQUIRED_OPTIONS.get(case, _REQUIRED_OPTIONS[family]))
        if is_complete and "DeformRoIPool" not in text and (case == "htc" or "'GN'" not in text.partition("'neck'")[0]):
            return text
    raise LookupError(f"no sampled config has the options of {case}")


def _compress_tensors(state_dict):
    """Return each tensor as its shape, seed, scale and shift. A shared tensor has the seed of its first key."""
    tensors, first_keys = {}, {}
    for key, tensor in state_dict.items():
        if tensor.is_floating_point():
            seed = zlib.crc32(first_keys.setdefault(tensor.data_ptr(), key).encode())
            samples, values = zoo.draw_samples(seed, tensor.shape).ravel(), tensor.double().numpy().ravel()
            (scale, shift), *_ = np.linalg.lstsq(np.stack([samples, np.ones_like(samples)], 1), values)
            is_affine = np.allclose(samples * scale + shift, values, atol=1e-5 * np.abs(values).max())
            tensors[key] = [
                list(tensor.shape),
                seed,
                scale,
                shift if is_affine else values.reshape(tensor.shape).tolist(),
            ]
            tensors[key][2] *= is_affine
    return tensors


def main(python_3: Path, python_2: Path):
    recording = {}
    with tempfile.TemporaryDirectory() as directory:
        image_paths = [Path(directory, f"{index}.png") for index in range(len(zoo.ENCODED_IMAGES))]
        for path, image in zip(image_paths, zoo.ENCODED_IMAGES, strict=True):
            path.write_bytes(image)
        for python, cases in ((python_3, zoo.VERSION_3_CASES), (python_2, zoo.VERSION_2_CASES)):
            config_directory = find_config_directory(python)
            jobs = {Path(directory, f"{index}.py"): Path(directory, case) for index, case in enumerate(cases)}
            for config_path, case in zip(jobs, cases, strict=True):
                config_path.write_text(_find_config_text(config_directory, case))
            for (config_path, output), results in zip(
                jobs.items(), run_mmdetection(python, jobs, (), image_paths), strict=True
            ):
                tensors = _compress_tensors(torch.load(output / "model.pth")["state_dict"])
                recording[output.name] = {"config": config_path.read_text(), "tensors": tensors, "results": results}
    zoo.RECORDING_PATH.write_bytes(lzma.compress(json.dumps(recording).encode()))


if __name__ == "__main__":
    typer.run(main)
