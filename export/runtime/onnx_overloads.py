"""Selects the overloads of an ONNX model's local functions that are written for ONNX Runtime's CPU provider."""

from pathlib import Path

import onnx

CPU_OVERLOAD = "onnxruntime_cpu"


def select_cpu_overloads(model: Path | bytes) -> bytes:
    """Return `model`, a path or a serialized model, with each call changed to its `CPU_OVERLOAD` if it has one."""
    proto = onnx.load_from_string(serialized := model.read_bytes() if isinstance(model, Path) else model)
    overloaded = {(function.domain, function.name) for function in proto.functions if function.overload == CPU_OVERLOAD}
    for node in proto.graph.node:
        if (node.domain, node.op_type) in overloaded:
            node.overload = CPU_OVERLOAD
    return proto.SerializeToString() if overloaded else serialized
