"""Registers an operator with `torch.library`, so that each exporter sees one node.

Exported models store the operator schemas, so a schema must never change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any, tree_flatten, tree_unflatten

Kernel = Callable[..., Tensor]

# The wrappers of `torch.library.custom_op` take longer than a small GPU kernel.
_library = torch.library.Library("deformserve", "DEF")


def register_operator(schema: str, *, run_reference: Kernel, run_cuda: Kernel, allocate_output: Kernel) -> None:
    """Define `torch.ops.deformserve.<name>` from `schema`. Each kernel takes the schema's arguments by position.

    Args:
        run_reference: the implementation in torch operators. It is the CPU kernel, and on every device the
            backward pass differentiates it.
        run_cuda: the CUDA kernel.
        allocate_output: the shape function, which exporters call with fake tensors.
    """
    name = _library.define(schema)
    _library.impl(name, run_reference, "CPU")
    _library.impl(name, run_cuda, "CUDA")
    torch.library.register_fake(f"deformserve::{name}", allocate_output, lib=_library)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, ctx.tree_spec = tree_flatten(inputs)
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in values]

    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Any, ...]:
        values = [
            constant if tensor is None else tensor.detach().requires_grad_(tensor.requires_grad)
            for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        leaf_mask = [isinstance(value, Tensor) and value.requires_grad for value in values]
        with torch.enable_grad():
            output = run_reference(*(inputs := tree_unflatten(values, ctx.tree_spec)))
        leaves = [value for value, is_leaf in zip(values, leaf_mask, strict=True) if is_leaf]
        leaf_gradients = iter(torch.autograd.grad(output, leaves, output_gradient, allow_unused=True))
        gradients = tree_unflatten([next(leaf_gradients) if is_leaf else None for is_leaf in leaf_mask], ctx.tree_spec)
        # Autograd expects a list of gradients for a list of tensors, but None for a list of numbers.
        return tuple(
            gradient if tree_any(torch.is_tensor, argument) else None
            for argument, gradient in zip(inputs, gradients, strict=True)
        )

    torch.library.register_autograd(f"deformserve::{name}", backward, setup_context=setup_context, lib=_library)


def register_composite_operator(schema: str, function: Kernel) -> None:
    """Define an operator from `schema` that calls `function` on every device, and takes its gradients from it."""
    _library.impl(_library.define(schema), function, "CompositeImplicitAutograd")
