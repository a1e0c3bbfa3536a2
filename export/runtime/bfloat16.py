"""Derives a bf16 ONNX model from an fp16 one, whose types already declare the tensors that must stay fp32."""

import onnx
from onnx import TensorProto, helper, numpy_helper

_BF16_DTYPE = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def convert_fp16_to_bf16(model: onnx.ModelProto) -> None:
    """Retype every fp16 constant, cast and value of `model` in place. It must have no local functions."""
    graph = model.graph
    constants = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                constants.append(attribute.t)
            elif (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
                attribute.i = TensorProto.BFLOAT16
    for constant in constants:
        if constant.data_type == TensorProto.FLOAT16:
            array = numpy_helper.to_array(constant).astype(_BF16_DTYPE)
            constant.CopyFrom(numpy_helper.from_array(array, constant.name))
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.BFLOAT16
