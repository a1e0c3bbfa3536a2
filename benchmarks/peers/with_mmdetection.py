"""Build each config's model with random weights, save it, and run it. This script runs in MMDetection's environment.

The arguments are image paths. Standard input is a JSON list with, for each model: its config's path, the output
directory for `model.pth` and `results.json`, and whether to train it briefly. Both 3.x and 2.x work.
"""

import ctypes
import json
import re
import subprocess
import sys
import time
import zlib
from ctypes import c_float, c_int, c_void_p
from pathlib import Path

import mmcv
import numpy as np
import torch
from mmcv.ops import DeformConv2d, ModulatedDeformConv2d
from mmdet.apis import inference_detector, init_detector
from mmdetection_training import IS_VERSION_3, train_briefly
from torch import nn

# The standard deviation of a layer's output, by a pattern of its name. Saturated scores would tie.
_OUTPUT_STDS = {
    "fc_cls$": 1.5,
    "rpn_cls$": 0.1,
    "rpn_reg$": 0.2,
    "conv_offset$": 0.7,
    r"(vfnet_reg|vfnet_reg_refine|tood_reg|conv_reg|rtm_reg)(\.\d)?$": 0.4,
    r"reppoints_pts_\w+_out$": 0.6,
    r"reg_branches\.\d\.4$": 0.3,
    r"wh_head\.2$": 4,
    # At a smaller scale SiLU's gain grows with its input, and activations diverge on other images.
    r"\.conv$": 6,
}
# What is added to a layer's bias: most scores are then low, and distances positive, as in a trained model.
_BIAS_SHIFTS = {
    r"((atss|gfl|vfnet|tood|conv|rtm)_cls(\.\d)?|reppoints_cls_out|heatmap_head\.2|cls_branches\.\d)$": -4,
    r"(tood_reg|rtm_reg\.\d|conv_reg\.\d)$": 1,
    "vfnet_reg$": -1,
    r"wh_head\.2$": 16,
}
# Emulates a grid of one thread, whose grid-stride loop then covers every element.
_CPU_KERNEL_SOURCE = """
#include <algorithm>
#include <cmath>
using std::max; using std::min;
#define __global__
#define __device__
struct { int x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
#include "common_cuda_helper.hpp"
#include "deform_roi_pool_cuda_kernel.cuh"
auto forward = deform_roi_pool_forward_cuda_kernel<float>;
"""


def register_cpu_deform_roi_pool(directory):
    """Compile mmcv's deformable RoI pooling kernel as C++, and register it. mmcv has no CPU implementation."""
    for stub_header in ("cuda.h", "pytorch_cuda_helper.hpp"):
        (directory / stub_header).touch()
    header_directory = Path(mmcv.__file__).parent / "ops" / "csrc" / "common" / "cuda"
    library_path = directory / "pool.so"
    command = ["g++", "-O2", "-shared", "-fPIC", "-xc++", "-", f"-I{directory}", f"-I{header_directory}"]
    subprocess.run([*command, "-o", library_path], input=_CPU_KERNEL_SOURCE, text=True, check=True)
    signature = ctypes.CFUNCTYPE(None, c_int, *[c_void_p] * 4, c_int, c_int, c_float, c_int, c_float, *[c_int] * 3)
    kernel = signature(c_void_p.in_dll(ctypes.CDLL(library_path), "forward").value)

    def forward(input, rois, offset, output, pooled_height, pooled_width, spatial_scale, sampling_ratio, gamma):
        tensors = [tensor.contiguous() for tensor in (input, rois, offset, output)]
        addresses = [tensor.data_ptr() if tensor.numel() else None for tensor in tensors]
        options = pooled_height, pooled_width, spatial_scale, sampling_ratio, gamma
        kernel(output.numel(), *addresses, *options, *input.shape[1:])

    sys.modules["mmcv.ops.deform_roi_pool"].ext_module.deform_roi_pool_forward = forward


def _look_up(values, name, default):
    return next((value for pattern, value in values.items() if re.search(pattern, name)), default)


def _draw_tensor(name, tensor, mean, std):
    """Seed by `name`, so that `benchmarks.zoo_fixtures` can store a tensor as its seed, scale and shift."""
    samples = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(tensor.shape))
    tensor.copy_(torch.tensor(mean + std * samples))


@torch.no_grad()
def randomize_weights(model, image_path):
    """Draw random weights, and scale each layer by its output on `image_path`, so that activations stay bounded."""
    hooks = {}

    def rescale_layer(name, layer, output):
        if not output.std(0 if output.dim() == 2 else None).sum() > 1e-3:
            return output
        hooks.pop(name).remove()
        if name.endswith("fc_cls"):
            # Without centering, one class would have a score near 1 for every RoI.
            layer.bias -= output.mean(0)
            output = output - output.mean(0)
        factor, shift = _look_up(_OUTPUT_STDS, name, 1) / output.std(), _look_up(_BIAS_SHIFTS, name, 0)
        for parameter in layer.parameters(recurse=False):
            parameter *= factor
        if shift:
            layer.bias += shift
        return output * factor + shift

    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.modules.conv._ConvNd | nn.Linear | DeformConv2d | ModulatedDeformConv2d)
        for key, parameter in layer.named_parameters(name, recurse=False):
            if is_linear:
                _draw_tensor(key, parameter, 0, layer.weight[0].numel() ** -0.5)
            elif "embed" in key:
                _draw_tensor(key, parameter, 0, 1)
            elif key.endswith((".weight", ".scale")):
                # With large residual branches, a random backbone amplifies rounding error far more than a trained one.
                gain = 0.2 if name.endswith(("bn3", "gn3")) else 1
                _draw_tensor(key, parameter, gain, 0.15 * gain)
            else:
                _draw_tensor(key, parameter, 0, 0.06)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            _draw_tensor(f"{name}.running_mean", layer.running_mean, 0, 0.1)
            _draw_tensor(f"{name}.running_var", layer.running_var, 1, 0.1)
        if is_linear:
            hooks[name] = layer.register_forward_hook(
                lambda layer, _, output, name=name: rescale_layer(name, layer, output)
            )
    inference_detector(model, image_path)
    # The remaining layers had no output to measure, for example at a pyramid level with no RoI for this image.
    for hook in hooks.values():
        hook.remove()


def detect_objects(model, image_path):
    start_time = time.perf_counter()
    result = inference_detector(model, image_path)
    seconds = time.perf_counter() - start_time
    if IS_VERSION_3:
        return {name: result.pred_instances[name].tolist() for name in ("bboxes", "scores", "labels")} | {
            "seconds": seconds
        }
    rows_by_class = result[0] if isinstance(result, tuple) else result
    rows, labels = np.concatenate(rows_by_class), [label for label, rows in enumerate(rows_by_class) for _ in rows]
    return {"bboxes": rows[:, :4].tolist(), "scores": rows[:, 4].tolist(), "labels": labels, "seconds": seconds}


def load_model(config, checkpoint=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return init_detector(config, checkpoint, device=device, **({"palette": "random"} if IS_VERSION_3 else {}))


def build_and_detect(config, directory, train, image_paths):
    directory.mkdir(exist_ok=True)
    model, checkpoint = load_model(config), str(directory / "model.pth")
    if "DeformRoIPool" in str(model.cfg.model) and not torch.cuda.is_available():
        register_cpu_deform_roi_pool(directory)
    randomize_weights(model, image_paths[0])
    meta = {"cfg" if IS_VERSION_3 else "config": model.cfg.pretty_text}
    torch.save({"meta": meta, "state_dict": model.state_dict()}, checkpoint)
    if train:
        train_briefly(config, checkpoint, image_paths).replace(checkpoint)
        model = load_model(config, checkpoint)
    results = [detect_objects(model, image_path) for image_path in image_paths]
    (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    for config, directory, train in json.load(sys.stdin):
        build_and_detect(config, Path(directory), train, sys.argv[1:])
