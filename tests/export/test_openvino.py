"""What is particular to the OpenVINO backend. test_runtimes.py and test_families.py check its results."""

import json
import math
from collections import Counter

import numpy as np
import onnx
import openvino
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deformserve.export.bundle import Bundle
from deformserve.export.quantization.calibrate import calibrate_model
from deformserve.export.quantization.quantize import quantize_model
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.conv_shapes import derive_conv_shapes
from deformserve.export.runtime.load import load_runtime
from deformserve.export.runtime.onnx import create_session_options, open_session
from deformserve.export.runtime.openvino import compile_model, read_model
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError
from tests.support.images import make_encoded_image, make_image
from tests.support.parity import assert_parity, make_resized_images, run_eager
from tests.support.server import start_cpu_server
from tests.support.tiny import SPEC

# The hook raises on any event that it records, so that a regression cannot send anything.
AUDIT_HOOK = """
import json, sys

def record_event(event, arguments):
    is_connection = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    is_lookup = event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1"
    is_telemetry = event == "import" and arguments[0].startswith("openvino_telemetry")
    if is_connection or is_lookup or is_telemetry or (event, arguments[:1]) == ("import", ("openvino",)):
        with open({path!r}, "a") as file:
            print(json.dumps(arguments[0] if event == "import" else event), file=file)
    if is_connection or is_lookup or is_telemetry:
        raise PermissionError(event)

sys.addaudithook(record_event)
"""


def test_start_opens_no_connection_and_imports_no_telemetry(bundle, tmp_path, monkeypatch):
    event_path = tmp_path / "events"
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK.format(path=str(event_path)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with start_cpu_server(bundle) as service:
        assert service.detect_one(make_encoded_image(), threshold=0)["detections"]
        assert "runs openvino fp32 on cpu" in service.read_log()
    assert set(map(json.loads, event_path.read_text().splitlines())) == {"openvino"}


def test_concurrent_batches_of_mixed_shapes_keep_their_own_results(bundle, tiny_detector):
    runtime = load_runtime(Bundle.from_directory(bundle), ExecutionTarget("openvino", "fp32"), threads=2)
    images = [np.asarray(make_image(seed, (128, 32 * (1 + seed % 4)))) for seed in range(8)]
    expected = [run_eager(tiny_detector, [image])[0] for image in images]
    # The first backlog starts a compilation, and the second runs on its result.
    for _ in range(2):
        waits = [runtime.submit(create_batch([image], SPEC.input)) for image in images]
        for image_expected, (actual,) in zip(expected, [wait() for wait in waits], strict=True):
            assert_parity(image_expected, actual, "fp32", runtime.output_schema)
        runtime._throughput_pool.result()


def count_precisions(graph, layer_type):
    """Return how many of the compiled nodes of `layer_type` run in each precision."""
    nodes = compile_model(graph, threads=1).get_runtime_model().get_ops()
    infos = [node.rt_info for node in nodes if node.rt_info["layerType"].astype(str) == layer_type]
    return Counter(info["runtimePrecision"].astype(str) for info in infos)


def test_bf16_graph_has_bf16_convolutions_and_fp32_coordinates_and_outputs(bundle):
    graph = read_model(onnx.load(bundle / "model.fp16.onnx"), use_bf16=True)
    types = {(node.get_type_name(), node.get_output_element_type(0).get_type_name()) for node in graph.get_ops()}
    assert {("Convolution", "bf16"), ("DeformableConvolution", "f32")} <= types
    assert {output.element_type for output in graph.outputs} == {openvino.Type.f32, openvino.Type.i64}
    assert count_precisions(graph, "DeformableConvolution") == {"f32": 3}


@pytest.mark.parametrize("layer_type", ["Convolution", "FullyConnected"])
def test_fp32_graph_is_not_compiled_to_a_reduced_precision(bundle, layer_type):
    assert count_precisions(read_model(onnx.load(bundle / "model.onnx")), layer_type).keys() == {"f32"}


def test_int8_convolution_keeps_its_bias_although_its_shape_is_read(bundle, tiny_detector, monkeypatch):
    """The transformer reads the shape of the output of `input_proj`."""
    model, batch = onnx.load(bundle / "model.onnx"), create_batch(make_resized_images(3), SPEC.input)
    plan = tiny_detector.build_quantization_plan()
    quantized = quantize_model(model, plan, calibrate_model(model, plan, [batch], threads=1))
    name = "proposal_generator.input_proj.output.DequantizeLinear"
    quantized.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    session = open_session(quantized.SerializeToString(), None, create_session_options(1))
    (expected,) = session.run([name], batch.build_inputs())
    actual = compile_model(read_model(quantized), threads=1)(batch.build_inputs())[name]
    assert np.abs((actual - expected).mean((0, 2, 3))).max() < 0.02 * expected.std()

    monkeypatch.setattr("deformserve.export.runtime.openvino.derive_conv_shapes", lambda model: None)
    with pytest.raises(UnavailableError, match="bias of the int8 convolution"):
        compile_model(read_model(quantized), threads=1)


CONVOLUTIONS = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 2))


@given(st.lists(CONVOLUTIONS, min_size=1, max_size=3), st.integers(33, 50), st.integers(-3, 2))
def test_derived_shape_equals_the_shape_of_the_convolutions_output(convolutions, height, start):
    initializers, lines = ["float scale = {1}"], []
    for index, (kernel, stride, padding, dilation) in enumerate(convolutions):
        shape = index + 2, index + 1, kernel, 1
        initializers.append(f"int8{list(shape)} integers{index} = {{{', '.join('1' * math.prod(shape))}}}")
        attributes = f"strides=[{stride}, 1], pads=[{padding}, 0, 1, {padding}], dilations=[{dilation}, 1]"
        lines += [
            f"weight{index} = DequantizeLinear(integers{index}, scale)",
            f"conv{index} = Conv<{attributes}>(x{index}, weight{index})",
            f"x{index + 1} = Relu(conv{index})",
        ]
    last_name = f"x{len(convolutions)}"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20]> g (float[2, 1, H, 5] x0) => (int64[R] shape, float[N, Y, X, C] y)'
        f" <{', '.join(initializers)}>"
        f" {{ {' '.join(lines)} y = Transpose<perm=[0, 2, 3, 1]>({last_name}) shape = Shape<start={start}>(y) }}"
    )
    derive_conv_shapes(model)
    assert [node.input for node in model.graph.node if node.op_type == "Shape"] == [["x0"]]
    session = open_session(model.SerializeToString(), None, create_session_options(1))
    shape, output = session.run(None, {"x0": np.zeros((2, 1, height, 5), np.float32)})
    assert tuple(shape) == output.shape[start:]
