"""Exports one `torch.export` program for every device, precision, batch size and padded size."""

import io
import warnings
from collections.abc import Sequence

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges

from deformserve.export.bundle import Artifact
from deformserve.export.exporters.job import ExportJob, create_example_inputs


def _remove_specializations(program: ExportedProgram) -> None:
    """Remove the assertions that tie `program` to the dtype, device and sizes of its example inputs.

    The tracer assumes that no feature map has a side of one cell, in order to infer strides. The graph is not
    decomposed, so its operators compute their own strides, and are valid for those sizes too.
    """
    # Without example inputs, `program.module()` generates no guard function.
    program.example_inputs = None
    for symbol, bounds in program.range_constraints.items():
        program.range_constraints[symbol] = ValueRanges(min(bounds.lower, 1), bounds.upper)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
            ):
                module.graph.erase_node(node)
            # A stack trace contains the paths and source lines of the exporting machine.
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
            module.recompile()


def export_artifacts(job: ExportJob, artifacts: Sequence[Artifact]) -> Sequence[Artifact]:
    """Write the pt2 file. This is the format's `Exporter`."""
    (artifact,) = artifacts
    inputs, dynamic_shapes = create_example_inputs(job.detector.spec.input)
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(job.detector, inputs, dynamic_shapes=dynamic_shapes)
        _remove_specializations(program)
        # torch's own file writer aborts the process when the disk is full.
        torch.export.save(program, buffer := io.BytesIO())
    (job.directory / artifact.file).write_bytes(buffer.getbuffer())
    return artifacts
