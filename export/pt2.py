"""Loads a bundle's `torch.export` program."""

import warnings
from os import PathLike
from pathlib import Path

import torch
from torch import nn
from torch.export.passes import move_to_device_pass

from deformserve.export.bundle import Manifest
from deformserve.export.runtime.batch import Runtime
from deformserve.export.runtime.pytorch import create_runtime, load_module
from deformserve.export.runtime.target import ExecutionTarget


def load_pt2(path: str | PathLike[str], device: str | torch.device = "cpu") -> nn.Module:
    """Load a bundle's `model.pt2` onto `device`, in fp32, with the plugins registered."""
    # torch requires a path to end in .pt2, and a snapshot's path does not, so pass a file object.
    with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
        program = torch.export.load(file)
    return move_to_device_pass(program, device).module()


def open_runtime(path: Path, manifest: Manifest, target: ExecutionTarget, threads: int) -> Runtime:
    """Open a pt2 file. This is the backend's `Loader`."""
    return create_runtime(load_module(load_pt2, path, manifest, target, threads), manifest, target)
