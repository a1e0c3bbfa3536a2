"""Test inputs for the operators, and ways to run one on each backend: the CPU, Triton and ONNX Runtime."""

from importlib.util import find_spec

import onnx
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from deformserve.export.exporters.onnx.model import export_module
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.export.runtime.onnx_overloads import select_cpu_overloads
from deformserve.models.ops import non_max_suppression, roi_pool, windows

KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TORCH_BACKENDS = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    ("triton", torch.float32),
    ("triton", torch.float16),
]
CONV_CASES = {
    "v2": {},
    "v1": {"modulated": False},
    "out of bounds": {"offset_std": 12.0},
    "asymmetric": {"kernel": (2, 3), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)},
    "groups": {"channels": 12, "groups": 3, "offset_groups": 2, "size": (3, 5)},
    "depthwise": {"channels": 6, "groups": 6, "offset_groups": 3, "size": (5, 3)},
    "one cell": {"size": (1, 1), "kernel": (1, 1), "padding": (0, 0), "offset_std": 0.4},
    "fused": {"channels": 32, "output_channels": 16, "offset_groups": 2, "stride": (1, 2)},
    "fused v1": {"channels": 128, "output_channels": 64, "modulated": False, "dilation": (2, 2), "size": (5, 7)},
}
# The maximum error, as a fraction of the largest expected value.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_BOX_OPERATOR_MODULES = {"pool_levels": roi_pool, "pool_windows": windows, "nms": non_max_suppression}


def parametrize_backends(backends):
    return pytest.mark.parametrize(("backend", "dtype"), backends, ids=lambda value: str(value).removeprefix("torch."))


def generate_pairs(min_value, max_value):
    return st.tuples(st.integers(min_value, max_value), st.integers(min_value, max_value))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).abs().max() <= _TOLERANCES[actual.dtype] * max(expected.abs().max(), 1e-3)


def make_conv_arguments(
    channels=8, output_channels=6, size=(7, 11), kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1),
    groups=1, offset_groups=1, modulated=True, offset_std=2.0, dtype=torch.float32,
):  # fmt: skip
    """Return random positional arguments for `deform_conv2d`, with a batch size of 3."""
    input = torch.randn(3, channels, *size).to(dtype)
    weight = torch.randn(output_channels, channels // groups, *kernel).to(dtype)
    output_size = F.conv2d(input.float(), weight.float(), None, stride, padding, dilation, groups).shape[2:]
    plane_count = offset_groups * kernel[0] * kernel[1]
    offset = (offset_std * torch.randn(3, 2 * plane_count, *output_size)).to(dtype)
    mask = torch.rand(3, plane_count, *output_size).to(dtype) if modulated else None
    return [input, offset, weight, torch.randn(output_channels).to(dtype), stride, padding, dilation, mask]


def run_operator(backend, module, operator, *arguments):
    """Call `operator`, which `module` defines. With no GPU, Triton interprets the module's kernel."""
    if backend == "cpu":
        return operator(*arguments)
    device_arguments = [value.to(KERNEL_DEVICE) if isinstance(value, torch.Tensor) else value for value in arguments]
    return (operator if KERNEL_DEVICE == "cuda" else module._run_triton)(*device_arguments).cpu()


class _FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def export_function(function, example_inputs, dynamic_axes):
    """Return `function` as an ONNX model, whose inputs are named input0, input1 and so on."""
    input_names = [f"input{index}" for index in range(len(example_inputs))]
    shapes = {"tensors": tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes)}
    model = export_module(_FunctionModule(function).eval(), tuple(example_inputs), shapes, input_names, ["output"])
    onnx.checker.check_model(model, full_check=True)
    return model


def build_onnx_inputs(tensors):
    return {f"input{index}": tensor.numpy() for index, tensor in enumerate(tensors)}


def create_openvino_call(model):
    """Return a function that runs the ONNX `model` on one thread, from inputs by name to its first output."""
    from deformserve.export.runtime.openvino import compile_model, read_model

    compiled_model = compile_model(read_model(model), threads=1)
    return lambda inputs: compiled_model(inputs, share_inputs=True)[0]


def export_to_onnx(function, example_inputs, dynamic_axes):
    """Export `function`, and return a function that runs the exported model in ONNX Runtime.

    The returned function also asserts that any CPU overloads, and OpenVINO where it is installed, give the same result.
    """
    serialized = (model := export_function(function, example_inputs, dynamic_axes)).SerializeToString()
    openvino_call = create_openvino_call(model) if find_spec("openvino") else None
    variants = [serialized, *{select_cpu_overloads(serialized)} - {serialized}]
    sessions = [open_session(variant, None, create_session_options(1)) for variant in variants]

    def run_session(*tensors):
        inputs = build_onnx_inputs(tensors)
        output, *other_outputs = (torch.from_numpy(session.run(None, inputs)[0]) for session in sessions)
        if openvino_call is not None:
            other_outputs.append(torch.from_numpy(openvino_call(inputs)))
        for other_output in other_outputs:
            if output.is_floating_point():
                assert_close(other_output, output.double())
            else:
                assert torch.equal(other_output, output)
        return output

    return run_session


class _TritonDispatchMode(TorchDispatchMode):
    """Dispatches the box operators to their Triton kernels, which are interpreted if there is no GPU."""

    has_launched = False

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace != "deformserve":
            return operator(*arguments, **keywords or {})
        self.has_launched = True
        device_arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(KERNEL_DEVICE), arguments)
        return _BOX_OPERATOR_MODULES[operator.overloadpacket.__name__]._run_triton(*device_arguments).cpu()


def run_box_function(backend, function, *tensors):
    """Run `function`, which calls operators on boxes. ONNX is exported with a smaller batch, maps and RoI count."""
    if backend == "onnx":
        dynamic_axes = [[0, 2, 3] if tensor.dim() == 4 and tensor.shape[1] != 5 else [0, 1] for tensor in tensors]
        example_inputs = [
            (tensor[:2, :4] if axes == [0, 1] else tensor[:2, :, 1:, 1:]).clone()
            for tensor, axes in zip(tensors, dynamic_axes, strict=True)
        ]
        return export_to_onnx(function, example_inputs, dynamic_axes)(*tensors)
    if backend == "cpu":
        return function(*tensors)
    with _TritonDispatchMode() as mode:
        result = function(*tensors)
    assert mode.has_launched
    return result


def make_boxes(box_count=5, corner_range=120, max_size=70):
    """Return boxes [3, box_count, 4]: one is empty, one is at the origin, and some are outside 104 x 88 pixels."""
    corners = torch.rand(3, box_count, 2) * corner_range - 25
    boxes = torch.cat([corners, corners + torch.rand(3, box_count, 2) * max_size], 2)
    boxes[0, 0, 2:] = boxes[0, 0, :2]
    boxes[1, 0] = torch.tensor([0, 0, 96, 48])
    return boxes
