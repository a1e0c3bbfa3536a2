"""Exports a module to one self-contained ONNX model."""

import logging
import warnings
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from deformserve.export.exporters.job import create_example_inputs
from deformserve.export.exporters.onnx.plugins import DOMAIN, OPSET, LocalFunctions, build_translation_table
from deformserve.models.detector import Detector
from deformserve.models.detectors.custom import CustomDetector
from deformserve.models.outputs import INPUT_NAMES


def _optimize_model(model: ir.Model) -> None:
    """Simplify `model` in place. Its rewrite rules are slow, so they run once, after the graph has been reduced."""
    passes.InlinePass()(model)
    optimizer.fold_constants_ir(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    optimizer.optimize_ir(model, num_iterations=1)
    passes.IdentityEliminationPass()(model)


def export_module(
    module: nn.Module,
    example_inputs: tuple[Tensor, ...],
    dynamic_shapes: Any,
    input_names: list[str],
    output_names: list[str],
) -> onnx.ModelProto:
    """Export `module` with its plugins lowered. The arguments are those of `torch.onnx.export`."""
    local_functions = LocalFunctions()
    # The exporter warns about its own internals, and logs each torchvision operator that it does not register.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            example_inputs,
            dynamo=True,
            dynamic_shapes=dynamic_shapes,
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            custom_translation_table=build_translation_table(local_functions),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    _optimize_model(program.model)
    # Node metadata contains stack traces, with the paths of the exporting machine.
    passes.ClearMetadataAndDocStringPass()(program.model)
    program.model.opset_imports[DOMAIN] = 1
    model = ir.to_proto(program.model)
    model.functions.extend(local_functions.build_protos())
    return model


def export_detector(detector: Detector | CustomDetector) -> onnx.ModelProto:
    """Export `detector` at its current precision, for any batch size and any multiple of `pad_to` on each side."""
    inputs, dynamic_shapes = create_example_inputs(detector.spec.input)
    return export_module(detector, inputs, dynamic_shapes, list(INPUT_NAMES), detector.output_schema.names)
