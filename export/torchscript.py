"""Compiles and loads TorchScript. torch 2.16 has no public API for it, so only this module imports the private one."""

import warnings
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution
from torch.jit._script import script
from torch.jit._serialization import load, save

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Runtime
from deformserve.export.runtime.pytorch import create_runtime, load_module
from deformserve.export.runtime.target import ExecutionTarget


def write_scripted_module(module: nn.Module, file: BinaryIO) -> None:
    """Compile `module` as TorchScript, and write its zip archive to `file`."""
    with warnings.catch_warnings(action="ignore"):  # TorchScript's deprecation warning.
        save(script(module), file)


def load_torchscript(path: str | PathLike[str], device: str | torch.device = "cpu") -> nn.Module:
    """Load a bundle's `model.pt` onto `device`, in fp32, with the plugins registered."""
    with warnings.catch_warnings(action="ignore"):  # TorchScript's deprecation warning.
        module: nn.Module = load(path, map_location=device)
    return module


def open_runtime(path: Path, manifest: Manifest, target: ExecutionTarget, threads: int) -> Runtime:
    """Open a TorchScript file. This is the backend's `Loader`."""
    module = load_module(load_torchscript, path, manifest, target, threads)

    def run_unoptimized(pixels: Tensor, sizes: Tensor) -> list[Tensor]:
        # The optimizing executor profiles and recompiles for each new shape, which takes seconds.
        with optimized_execution(False):
            outputs: list[Tensor] = module(pixels, sizes)
        return outputs

    return create_runtime(run_unoptimized, manifest, target)
