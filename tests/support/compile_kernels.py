"""Compiles each Triton kernel to machine code for an old and a new GPU, with no GPU present.

It prints each kernel's name, the compute capability, and the bytes per thread that spill from registers.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from deformserve.models.ops import deform_attention, deform_conv, non_max_suppression, pyramid, roi_pool, windows

run_kernel = triton.JITFunction.run


def compile_without_launch(kernel, *arguments, warmup, **options):
    compiled = run_kernel(kernel, *arguments, warmup=True, **options)
    with tempfile.NamedTemporaryFile(buffering=0) as cubin_file:
        cubin_file.write(compiled.asm["cubin"])
        resource_usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_file.name], text=True
        )
    print(compiled.name, compiled.metadata.target.arch, re.search(r"STACK:(\d+)", resource_usage)[1])


def compile_all_kernels(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=id)
    )
    torch.cuda.is_available, torch.cuda.get_device_capability = lambda: True, lambda: divmod(capability, 10)
    for dtype in (torch.float32, torch.float16):
        features, offsets = torch.zeros(2, 64, 8, 8, dtype=dtype), torch.zeros(2, 18, 8, 8, dtype=dtype)
        weight, geometry = torch.zeros(128, 64, 3, 3, dtype=dtype), [[1, 1]] * 3
        deform_conv._run_triton(features, offsets, weight, weight[:, 0, 0, 0], *geometry, offsets[:, :9])
        deform_conv._run_triton(features, offsets, weight, None, *geometry, None)
        bins, levels = torch.zeros(2, 4, 4, 4, 4), torch.zeros(2, 4, dtype=torch.int64)
        roi_pool._run_triton([features], bins, None, [0.125], 2, False, 0)
        roi_pool._run_triton([features], bins, None, [0.125], 4, True, 4)
        roi_pool._run_triton([features, features], bins, levels, [0.25, 0.125], 0, False, 0)
        deform_attention._run_triton([features] * 3, torch.zeros(2, 5, 2, 3, 4, 2), torch.zeros(2, 5, 2, 3, 4))
        pyramid._run_triton(features, [6, 3, 2, 1])
        windows._run_triton(features, bins[:, :, 0, 0].long(), [6, 3, 2, 1])
    non_max_suppression._run_triton(bins[:, :, 0, 0], levels.float(), levels, 0.5, 100)


if __name__ == "__main__":
    triton.JITFunction.run = compile_without_launch
    compile_all_kernels(75)
    compile_all_kernels(90)
