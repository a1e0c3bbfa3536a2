"""Finds the layers of an ONNX graph that run in int8, and the activations that are quantized.

Each activation is named after its layer, because the exporter's tensor names change between versions of torch.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

from deformserve.models.detector import QuantizationPlan


class QuantizedLayer(NamedTuple):
    name: str
    node: ir.Node
    """A Conv or a MatMul."""
    input: ir.Value
    weight: NDArray[Any]


class Activation(NamedTuple):
    name: str
    """`<layer>.input`, `<layer>.output`, or `<layer>.sum` for the residual sum after the layer."""
    value: ir.Value
    is_layer_output: bool
    """If so, it exists only in 8 bits. Otherwise, consumers other than quantized layers read it in fp32."""


def _find_sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and consumers[0].op_type == op_type else None


def _get_output_after_relu(node: ir.Node) -> ir.Value:
    """Return the output of `node`, or of its ReLU if it has one. Quantizing to an unsigned range subsumes the ReLU."""
    return (_find_sole_consumer(node.outputs[0], "Relu") or node).outputs[0]


def get_constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return the array of `value`, or None if it is not a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def find_quantized_layers(graph: ir.Graph, plan: QuantizationPlan) -> Iterator[QuantizedLayer]:
    """Yield the nodes of the layers in `plan`, in graph order. The nth call of a shared layer is named `<name>#n`."""
    call_counts: Counter[str] = Counter()
    for node in graph:
        if node.op_type not in ("Conv", "MatMul") or (weight := get_constant(node.inputs[1])) is None:
            continue
        # The exporter renames a linear layer's weight when it transposes it, but not its bias.
        parameter_node = node if node.op_type == "Conv" else _find_sole_consumer(node.outputs[0], "Add")
        if parameter_node is None or (parameter := parameter_node.inputs[1]) is None:
            continue
        # An initializer has its state_dict key: `<layer name>.<parameter name>`.
        name = (parameter.name or "").rpartition(".")[0]
        if name in plan.layers and (input := node.inputs[0]) is not None:
            # The levels of a feature pyramid share a layer, but have different ranges.
            call_counts[name] += 1
            yield QuantizedLayer(name if call_counts[name] == 1 else f"{name}#{call_counts[name]}", node, input, weight)


def find_activations(graph: ir.Graph, plan: QuantizationPlan) -> list[Activation]:
    """Return the inputs of the layers in `plan`, and the outputs of its convolutions and residual sums."""
    activations: dict[ir.Value, Activation] = {}
    for layer in find_quantized_layers(graph, plan):
        activations.setdefault(layer.input, Activation(f"{layer.name}.input", layer.input, is_layer_output=False))
        if layer.node.op_type == "Conv":
            output = _get_output_after_relu(layer.node)
            activations[output] = Activation(f"{layer.name}.output", output, is_layer_output=True)
            if layer.name in plan.residual_layers and (sum_node := _find_sole_consumer(layer.node.outputs[0], "Add")):
                output = _get_output_after_relu(sum_node)
                activations[output] = Activation(f"{layer.name}.sum", output, is_layer_output=True)
    return list(activations.values())


def _find_connected_values(value: ir.Value, convolutions: set[ir.Node]) -> set[ir.Value] | None:
    """Return the values that Relu and Add nodes connect to `value`.

    Returns:
        None unless all of their other producers and consumers are ungrouped members of `convolutions`.
    """
    connected, stack = {value}, [value]
    while stack:
        current = stack.pop()
        if current.is_graph_output() or (producer := current.producer()) is None:
            return None
        for node in (producer, *current.consumers()):
            if node.op_type in ("Relu", "Add"):
                neighbors = {neighbor for neighbor in (*node.inputs, *node.outputs) if neighbor is not None} - connected
                connected |= neighbors
                stack += neighbors
            elif node.op_type != "Shape" and (node not in convolutions or node.attributes.get_int("group", 1) != 1):
                return None
    return connected


def find_equalization_groups(graph: ir.Graph, plan: QuantizationPlan) -> set[tuple[str, ...]]:
    """Return groups of activation names. A group's channels can be rescaled by folding the scales into weights."""
    values = {activation.name: activation.value for activation in find_activations(graph, plan)}
    convolutions = {layer.node for layer in find_quantized_layers(graph, plan) if layer.node.op_type == "Conv"}
    groups = (_find_connected_values(value, convolutions) for value in values.values())
    return {tuple(name for name, value in values.items() if value in group) for group in groups if group}
