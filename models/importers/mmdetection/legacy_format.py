"""Reads the checkpoint format of torch 1.5 and earlier, which much of MMDetection's 2.x zoo has.

torch 2.16 opens that format only with an unrestricted unpickler. A file contains five pickles: a magic number, a
protocol version, system information, the saved object and its storages' keys. Then, for each key, come the element
count as an int64 and the elements.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only `allowed_globals` and the names that describe tensors. Storages are allocated but not filled."""

    def __init__(self, file: BufferedReader, allowed_globals: Mapping[str, object]) -> None:
        # Python 2 pickled text and NumPy's buffers alike as bytes, and Latin-1 decodes both.
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Tensor] = {}
        self._unallocated_bytes = os.fstat(file.fileno()).st_size

        def rebuild_tensor(storage: Tensor, offset: int, size: Sequence[int], stride: Sequence[int], *_: Any) -> Tensor:
            # This checks the view against the bounds of the storage.
            return torch.as_strided(storage, size, stride, offset)

        self._globals = {
            **allowed_globals,
            **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_DTYPES.items()},
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
            "torch._utils._rebuild_tensor_v2": rebuild_tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if qualified_name not in self._globals:
            raise pickle.UnpicklingError(f"GLOBAL {qualified_name} is not allowed")
        return self._globals[qualified_name]

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        if view is not None:
            raise pickle.UnpicklingError(f"storage {key} is a view of another, which torch 0.4 and later do not write")
        if key not in self.storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise pickle.UnpicklingError(f"storage {key} has {element_count} elements, more than the file contains")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]


def is_legacy_checkpoint(path: Path) -> bool:
    """Return whether `path` starts with the pickled magic number of the legacy format."""
    with path.open("rb") as file:
        return _MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def load_legacy_checkpoint(path: Path, allowed_globals: Mapping[str, object]) -> object:
    """Return the saved object, with its tensors on the CPU.

    Args:
        allowed_globals: what to substitute for each `module.name` that the pickle may refer to.
    """
    with path.open("rb") as file:
        storages: dict[str, Tensor] = {}
        values = []
        # Each pickle has its own memo, and so needs its own unpickler.
        for _ in range(5):
            values.append((unpickler := _RestrictedUnpickler(file, allowed_globals)).load())
            storages |= unpickler.storages
        *_, saved_object, keys = values
        if sorted(keys) != sorted(storages):
            raise pickle.UnpicklingError(f"the file lists {len(keys)} storages, and its tensors use {len(storages)}")
        for key in keys:
            storage = storages[key]
            has_element_count = file.read(8) == storage.numel().to_bytes(8, "little")
            if not has_element_count or file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
                raise pickle.UnpicklingError(f"storage {key} is truncated")
    return saved_object
