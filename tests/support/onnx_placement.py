"""The device placement of an ONNX graph's nodes. A node with no CUDA kernel silently runs on the CPU."""

import json
import math
from pathlib import Path

import onnx
import onnx.inliner
import onnxruntime

from deformserve.export.runtime.onnx import create_session_options, open_session

# ONNX Runtime lists its CUDA kernels only where there is a GPU. A test checks this set against that list there.
CUDA_OPERATOR_TYPES = {
    "Abs", "Add", "And", "ArgMax", "Cast", "Ceil", "Clip", "Concat", "Conv", "Cos", "DeformConv", "Div", "Equal", "Exp",
    "Expand", "Flatten", "Floor", "Gather", "GatherElements", "GatherND", "Gemm", "Greater", "GreaterOrEqual",
    "GridSample", "InstanceNormalization", "LayerNormalization", "Less", "LessOrEqual", "Log", "MatMul", "Max",
    "MaxPool", "Min", "Mod", "Mul", "NonMaxSuppression", "NonZero", "Not", "Pad", "Pow", "Range", "Reciprocal",
    "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Resize", "RoiAlign", "ScatterElements",
    "Shape", "Sigmoid", "Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Tile", "TopK",
    "Transpose", "Unsqueeze", "Where", "ConvTranspose", "HardSigmoid", "Loop", "Neg",
}  # fmt: skip
# A shape has one element for each axis.
_MAX_SHAPE_ELEMENTS = 8


def list_operator_types(path):
    """Return the operators that need kernels. A session turns Constant into an initializer, and CastLike into Cast."""
    model = onnx.inliner.inline_local_functions(onnx.load(path))
    return {node.op_type for node in model.graph.node} - {"Constant", "CastLike"}


def list_cpu_nodes(path, batch, output_directory):
    """Run `batch` on the GPU, and return the nodes that the CPU ran on anything larger than a shape."""
    options = create_session_options(threads=1)
    options.enable_profiling, options.profile_file_prefix = True, str(output_directory / "profile")
    session = open_session(path, 0, options)
    session.run(None, batch.build_inputs())
    nodes = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    assert any(node.get("provider") == "CUDAExecutionProvider" for node in nodes)
    return [
        (node["op_name"], node["input_type_shape"])
        for node in nodes
        if node.get("provider") == "CPUExecutionProvider"
        and any(
            math.prod(shape) > _MAX_SHAPE_ELEMENTS for tensor in node["input_type_shape"] for shape in tensor.values()
        )
    ]


def list_cuda_kernels():
    """Return the operator types that the CUDA provider implements."""
    onnxruntime.preload_dlls()
    kernels = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return {kernel.op_name for kernel in kernels if kernel.provider == "CUDAExecutionProvider"}
