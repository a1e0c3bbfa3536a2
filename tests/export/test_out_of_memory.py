"""Classification of the runtimes' real allocation errors."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from deformserve.export.runtime.batch import is_out_of_memory


def test_is_out_of_memory_matches_only_allocation_failures():
    script = torch.jit.CompilationUnit("def f(size: int):\n    return torch.ones(size)\n")
    graph = '<ir_version: 9, opset_import: ["": 19]> f (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }'
    session = onnxruntime.InferenceSession(
        onnx.parser.parse_model(graph).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for allocate in (script.f, lambda size: session.run(None, {"size": np.array([size])}), np.ones):
        for size, expected in ((1 << 50, True), (-1, False)):
            with pytest.raises(Exception) as raised:
                allocate(size)
            assert is_out_of_memory(raised.value) == expected, raised.value
