"""Makes an ONNX model compute the shape of each int8 convolution's output from that of its input.

OpenVINO 2026.5 applies one channel's bias to all channels of an int8 convolution whose output's shape is also read.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_SHAPE_PRESERVING_OPERATORS = "QuantizeLinear", "DequantizeLinear", "Relu", "Cast"


class _ShapeBuilder:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._producers = {name: node for node in graph.node for name in node.output}
        self._initializers = {initializer.name: initializer for initializer in graph.initializer}
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, op_type: str, *inputs: str | list[int], output: str | None = None) -> str:
        """Append a node whose inputs are value names or int64 constants, and return its output's name."""
        input_names = [name if isinstance(name, str) else self._add_constant(name) for name in inputs]
        output = output or f"conv_shape.{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, input_names, [output]))
        return output

    def _add_constant(self, values: list[int]) -> str:
        name, tensor = f"conv_shape.{len(self.nodes)}", numpy_helper.from_array(np.array(values, np.int64))
        self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        return name

    def is_derivable(self, name: str) -> bool:
        """Return whether the value `name` has the shape of an int8 convolution's output, or a permutation of it."""
        if (node := self._producers.get(name)) is None:
            return False
        if node.op_type == "Conv":
            return node.input[1] in self._producers and self._producers[node.input[1]].op_type == "DequantizeLinear"
        return node.op_type in (*_SHAPE_PRESERVING_OPERATORS, "Transpose") and self.is_derivable(node.input[0])

    def add_shape(self, name: str) -> str:
        """Append nodes that compute the shape [4] of the feature map `name`, and return its name."""
        if not self.is_derivable(name):
            return self.add_node("Shape", name)
        node = self._producers[name]
        input_shape = self.add_shape(node.input[0])
        attributes = {attribute.name: list(attribute.ints) for attribute in node.attribute}
        if node.op_type == "Transpose":
            return self.add_node("Gather", input_shape, attributes["perm"])
        if node.op_type != "Conv":
            return input_shape
        channel_count, _, *kernel = self._initializers[self._producers[node.input[1]].input[0]].dims
        strides, dilations = attributes.get("strides", [1, 1]), attributes.get("dilations", [1, 1])
        pads = attributes.get("pads", [0] * 4)
        increments = [pads[i] + pads[i + 2] - dilations[i] * (kernel[i] - 1) - 1 + strides[i] for i in range(2)]
        without_channels = self.add_node("Mul", input_shape, [1, 0, 1, 1])
        padded = self.add_node("Add", without_channels, [0, channel_count, *increments])
        return self.add_node("Div", padded, [1, 1, *strides])


def derive_conv_shapes(model: onnx.ModelProto) -> None:
    """Replace each Shape node that reads an int8 convolution's output, in place. `model` has no local functions."""
    builder = _ShapeBuilder(model.graph)
    for node in model.graph.node:
        if node.op_type == "Shape" and builder.is_derivable(node.input[0]):
            bounds = {"start": 0, "end": 4} | {attribute.name: attribute.i for attribute in node.attribute}
            shape = builder.add_shape(node.input[0])
            builder.add_node("Slice", shape, [bounds["start"]], [bounds["end"]], output=node.output[0])
        else:
            builder.nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(builder.nodes)
