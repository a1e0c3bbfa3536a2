"""Injects GPU faults, with their real exception types, into a worker's runtime. Python imports it from PYTHONPATH.

The file at FAULT_FILE contains the active fault: nothing, `memory <max batch size>`, `sticky` or `hang`.
An image whose first pixel is `CRASH_PIXEL` always causes a segmentation fault.
"""

import os
import signal
import sys
import threading
from pathlib import Path

CRASH_PIXEL = [1, 2, 3]
STICKY_ERROR_MESSAGE = "CUDA error: an illegal memory access was encountered"
has_sticky_error = False


def inject_fault(pixels, out_of_memory_error, sticky_error):
    global has_sticky_error
    fault_file = Path(os.environ["FAULT_FILE"])
    fault, _, max_batch_size = fault_file.read_text().partition(" ")
    if fault == "memory" and len(pixels) > int(max_batch_size):
        raise out_of_memory_error
    has_sticky_error |= fault == "sticky"
    if has_sticky_error:
        raise sticky_error
    if fault == "hang":
        fault_file.write_text("")
        threading.Event().wait()
    if CRASH_PIXEL in pixels[:, 0, 0].tolist():
        os.kill(os.getpid(), signal.SIGSEGV)


def patch_onnx_runtime():
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

    original_run = onnxruntime.InferenceSession.run

    def run_with_faults(session, output_names, inputs):
        inject_fault(
            inputs["pixels"],
            RuntimeException("AllocateRawInternal: Failed to allocate memory for requested buffer of size 9"),
            Fail(f"{STICKY_ERROR_MESSAGE}; file=/src/onnxruntime/core/cuda_call.cc"),
        )
        return original_run(session, output_names, inputs)

    onnxruntime.InferenceSession.run = run_with_faults


def patch_torch_runtime():
    import torch

    from deformserve.export.runtime import pytorch

    original_run = pytorch.run_model

    def run_with_faults(model, pixels, sizes):
        inject_fault(
            pixels,
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"),
            torch.AcceleratorError(STICKY_ERROR_MESSAGE),
        )
        return original_run(model, pixels, sizes)

    pytorch.run_model = run_with_faults


if "deformserve.service.worker" in sys.orig_argv:
    (patch_onnx_runtime if os.environ["DEFORMSERVE_RUNTIME"] == "onnx" else patch_torch_runtime)()
