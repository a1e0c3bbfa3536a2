"""Rewrites an fp32 ONNX model so that the layers of a quantization plan run in int8.

The result has standard QuantizeLinear/DequantizeLinear (QDQ) pairs, which ONNX Runtime fuses into integer kernels.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from deformserve.export.quantization.calibrate import Calibration
from deformserve.export.quantization.layers import QuantizedLayer, find_activations, find_quantized_layers, get_constant
from deformserve.models.detector import QuantizationPlan


def _round_filters(filters: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round weights [outputs, inputs, ...] so that the errors cancel within each kernel, then within each filter.

    Adjacent pixels are correlated and activations are positive, so errors of one sign would accumulate. For example,
    an edge filter whose weights no longer sum to zero responds to uniform color.
    """
    rounded = filters.round()
    for leading_axis_count in (2, 1):
        shape = (*filters.shape[:leading_axis_count], -1)
        if filters.ndim > leading_axis_count:
            error = (rounded - filters).reshape(shape)
            excess = error.sum(-1, keepdims=True).round()
            # Reverse the rounding of the `excess` weights that have the largest errors in that direction.
            rank = (-error * np.sign(excess)).argsort(-1).argsort(-1)
            rounded -= (np.sign(excess) * (rank < np.abs(excess))).reshape(filters.shape)
    return rounded.clip(-127, 127)


class _GraphEditor:
    """Appends nodes to a graph in any order. The caller sorts the graph afterward."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph

    def add_initializers(self, prefix: str, **arrays: NDArray[Any]) -> list[ir.Value]:
        values = [ir.val(f"{prefix}.{name}", const_value=ir.tensor(array)) for name, array in arrays.items()]
        for value in values:
            self._graph.register_initializer(value)
        return values

    def add_node(self, op_type: str, prefix: str, inputs: list[ir.Value], **attributes: Any) -> ir.Value:
        self._graph.append(node := ir.node(op_type, inputs, attributes))
        node.outputs[0].name = f"{prefix}.{op_type}"
        return node.outputs[0]

    def insert_qdq(self, prefix: str, value: ir.Value, value_range: NDArray[Any]) -> tuple[ir.Value, np.float32]:
        """Quantize `value` to uint8 over `value_range` [2], and return the dequantized value and the scale."""
        low, high = min(value_range[0], 0.0), max(value_range[1], 1e-6)
        scale = np.float32((high - low) / 255)
        parameters = self.add_initializers(prefix, scale=np.array(scale), zero=np.array(round(-low / scale), np.uint8))
        quantized = self.add_node("QuantizeLinear", prefix, [value, *parameters])
        return self.add_node("DequantizeLinear", prefix, [quantized, *parameters]), scale

    def add_quantized_constant(self, prefix: str, integers: NDArray[Any], scales: NDArray[Any], axis: int) -> ir.Value:
        """Store `integers` with one of `scales` for each index of `axis`, and return the dequantized value."""
        zero_points = np.zeros_like(scales, integers.dtype)
        inputs = self.add_initializers(prefix, integers=np.ascontiguousarray(integers), scale=scales, zero=zero_points)
        return self.add_node("DequantizeLinear", prefix, inputs, axis=axis)


def _compute_max_pair_sums(filters: NDArray[Any]) -> NDArray[Any]:
    """Return each filter's largest absolute sum of a pair of weights that are adjacent in channels-last order."""
    weights = np.moveaxis(filters, 1, -1).reshape(len(filters), -1)
    return np.asarray(np.abs(np.add.reduceat(weights, range(0, weights.shape[1], 2), 1)).max(1))


def _quantize_parameters(
    editor: _GraphEditor,
    layer: QuantizedLayer,
    input_scale: np.float32,
    input_channel_scale: Any,
    calibration: Calibration,
) -> None:
    """Replace the weight of `layer` with int8, and a convolution's bias with int32.

    Args:
        input_scale: the quantization scale of the layer's input.
        input_channel_scale: the equalization scale [C, 1, 1] of its input, or 1. The weight absorbs its inverse.
    """
    node, output_axis = layer.node, 0 if layer.node.op_type == "Conv" else 1
    channel_scale = calibration.get(f"{layer.name}.output.gain", 1)
    shift = calibration.get(f"{layer.name}.output.shift", 0)
    filters = ((np.moveaxis(layer.weight, output_axis, 0) / input_channel_scale).T * channel_scale).T
    original_bias = get_constant(node.inputs[2]) if len(node.inputs) > 2 else None
    bias = channel_scale * ((np.zeros(len(filters), np.float32) if original_bias is None else original_bias) + shift)
    scales = np.abs(filters).reshape(len(filters), -1).max(1) / 127
    # AVX2 sums each pair of products in 16 bits, which fit 255 x 128. Rounding can add almost 1 to each weight.
    scales = np.maximum(scales, _compute_max_pair_sums(filters) / 127)
    # A dead channel's weights are near zero, and its bias must still fit in 32 bits at their scale.
    scales = np.maximum(scales, np.abs(bias) / input_scale / 2**30 + 1e-12).astype(np.float32)
    integers = np.moveaxis(_round_filters((filters.T / scales).T).astype(np.int8), 0, output_axis)
    node.replace_input_with(1, editor.add_quantized_constant(f"{layer.name}.weight", integers, scales, output_axis))
    if node.op_type == "Conv":
        node.resize_inputs(3)
        bias_scales = scales * input_scale
        integers = (bias / bias_scales).round().astype(np.int32)
        node.replace_input_with(2, editor.add_quantized_constant(f"{layer.name}.bias", integers, bias_scales, 0))


def quantize_model(model: onnx.ModelProto, plan: QuantizationPlan, calibration: Calibration) -> onnx.ModelProto:
    """Return a copy of the fp32 `model` with uint8 activations and per-channel int8 weights in the layers of `plan`."""
    ir_model = ir.from_proto(model)
    graph, editor = ir_model.graph, _GraphEditor(ir_model.graph)
    layers = list(find_quantized_layers(graph, plan))
    for name, value, is_layer_output in find_activations(graph, plan):
        consumer_layers = [layer for layer in layers if layer.input is value]
        uses = list(value.uses()) if is_layer_output else [(layer.node, 0) for layer in consumer_layers]
        channel_scale: Any = calibration[f"{name}.gain"][:, None, None] if f"{name}.gain" in calibration else 1
        if name == f"{plan.first_layer}.input":
            value = editor.add_node("Mul", name, [value, *editor.add_initializers(name, gain=channel_scale)])
        dequantized, scale = editor.insert_qdq(name, value, calibration[f"{name}.range"])
        for consumer, input_index in uses:
            consumer.replace_input_with(input_index, dequantized)
        for layer in consumer_layers:
            _quantize_parameters(editor, layer, scale, channel_scale, calibration)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
    graph.sort()
    return ir.to_proto(ir_model)
