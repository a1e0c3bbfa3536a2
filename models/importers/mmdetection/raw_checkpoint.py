"""Reads a checkpoint's state dict and metadata with a restricted unpickler."""

import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.file_types import describe_unsupported_file
from deformserve.models.importers.mmdetection.legacy_format import is_legacy_checkpoint, load_legacy_checkpoint


class _InertStub:
    """Replaces a global that only training state uses. It accepts any arguments and state, and ignores them."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _DictStub:
    """Replaces a subclass of dict, because torch's unpickler sets items only on the classes that it knows."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


_INERT_GLOBALS = [
    *("builtins.getattr", "mmengine.logging.history_buffer.HistoryBuffer", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
]
_DICT_GLOBALS = ["mmengine.config.config.ConfigDict", "mmcv.utils.config.ConfigDict"]
_STUBS: dict[str, type] = {**dict.fromkeys(_INERT_GLOBALS, _InertStub), **dict.fromkeys(_DICT_GLOBALS, _DictStub)}


class RawCheckpoint(NamedTuple):
    state_dict: dict[str, Tensor]
    meta: dict[str, Any]


def _unpickle_file(path: Path) -> object:
    try:
        if is_legacy_checkpoint(path):
            return load_legacy_checkpoint(path, _STUBS)
        safe_globals = torch.serialization.safe_globals([(stub, name) for name, stub in _STUBS.items()])
        # torch warns about every pickle protocol except its default.
        with safe_globals, warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # An unpickler can raise any exception for a file that is not a checkpoint.
        if description := describe_unsupported_file(path):
            raise CheckpointError(description) from None
        if isinstance(error, pickle.UnpicklingError) and (global_match := re.search(r"GLOBAL (\S+)", str(error))):
            raise CheckpointError(
                f"its pickle refers to {global_match[1]}, and loading that would execute code"
            ) from None
        raise CheckpointError(
            "it is not a readable checkpoint: it is truncated, or torch.save did not write it"
        ) from error


def read_raw_checkpoint(path: Path) -> RawCheckpoint:
    """Read a Runner's checkpoint or a bare state dict, and normalize its keys to those of MMDetection 3.x."""
    content = _unpickle_file(path)
    state_dict = content.get("state_dict", content) if isinstance(content, dict) else None
    if not (isinstance(content, dict) and isinstance(state_dict, dict) and state_dict):
        raise CheckpointError("it contains no state dict")
    invalid_keys = [
        key for key, value in state_dict.items() if not (isinstance(key, str) and isinstance(value, Tensor))
    ]
    if invalid_keys:
        raise CheckpointError(
            f"it has no `state_dict` of tensors, as MMDetection writes: the entry {invalid_keys[0]!r} is invalid"
        )
    state_dict = {key.removeprefix("module."): tensor for key, tensor in state_dict.items()}
    # The EMA hooks of 2.x add these buffers for training. Inference reads the regular keys.
    ema_keys = {f"ema_{key.replace('.', '_')}" for key in state_dict}
    state_dict = {
        key.replace("conv2_offset.", "conv2.conv_offset."): tensor
        for key, tensor in state_dict.items()
        if key not in ema_keys
    }
    return RawCheckpoint(state_dict, meta if isinstance(meta := content.get("meta"), dict) else {})
