"""Helpers for the bodies of model-local functions. Each takes an operator builder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def make_constant(op: Any, values: Any, dtype: type = np.int64) -> Any:
    return op.Constant(value=ir.tensor(np.array(values, dtype)))


def make_range(op: Any, size: Any) -> Any:
    """Return 0, 1, ..., `size` - 1, where `size` has shape [1]."""
    return op.Range(make_constant(op, 0), op.Squeeze(size), make_constant(op, 1))


def get_size(op: Any, tensor: Any, axis: int) -> Any:
    """Return the size of `axis`, with shape [1]."""
    return op.Shape(tensor, start=axis, end=axis + 1)


def reshape(op: Any, tensor: Any, *sizes: Any) -> Any:
    """Reshape `tensor` to the concatenation of `sizes`, each an int or a 1-D tensor."""
    size_tensors = [make_constant(op, [size]) if isinstance(size, int) else size for size in sizes]
    return op.Reshape(tensor, op.Concat(*size_tensors, axis=0))


def flatten_levels(op: Any, levels: Any, level_count: int) -> Any:
    """Return `levels` [N, R] as [N * R], clamped to 0 .. `level_count` - 1."""
    return op.Max(op.Min(reshape(op, levels, -1), level_count - 1), 0)


def map_levels(op: Any, levels: Any, level_count: int, compute_rows: Callable[[int, Any], Any]) -> Any:
    """Return a row for each region of `levels` [N, R], in order.

    Args:
        compute_rows: returns the rows of one level, from the level and its regions' flat indices, which may be empty.
    """
    flat_levels = flatten_levels(op, levels, level_count)
    indices_by_level = [reshape(op, op.NonZero(op.Equal(flat_levels, level)), -1) for level in range(level_count)]
    rows_by_level = [compute_rows(level, roi_indices) for level, roi_indices in enumerate(indices_by_level)]
    permutation = op.Concat(*indices_by_level, axis=0)
    inverse_permutation = op.ScatterElements(permutation, permutation, make_range(op, op.Shape(permutation)))
    return op.Gather(op.Concat(*rows_by_level, axis=0), inverse_permutation)
