"""Exports a small model of each MMDetection family, and compares the service with the real library's detections."""

import numpy as np
import onnx
import pytest

from deformserve.export.bundle import Bundle
from deformserve.export.quantization.calibrate import calibrate_model
from deformserve.export.quantization.quantize import quantize_model
from deformserve.export.reference_cases import create_batch
from deformserve.export.runtime.backends import BACKENDS
from deformserve.export.runtime.load import load_runtime, verify_artifact
from deformserve.export.runtime.onnx import OnnxCpuRuntime
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.preprocessing.decode import EncodedImage
from tests.support.images import make_image
from tests.support.mmdetection import count_matches
from tests.support.onnx_placement import CUDA_OPERATOR_TYPES, list_operator_types
from tests.support.parity import assert_parity
from tests.support.server import start_server
from tests.support.targets import needs_gpu
from tests.support.zoo import ENCODED_IMAGES, VERSION_3_CASES, load_case, read_recording, save_case_checkpoint

# An export takes a minute or two. CenterNet's is the shortest.
pytestmark = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case == "centernet" else pytest.mark.slow) for case in VERSION_3_CASES]
)


@pytest.fixture
def bundle(case, tmp_path, export_once):
    directory = export_once(f"mmdetection-{case}", save_case_checkpoint(case, tmp_path / "model.pth"))
    return Bundle.from_directory(directory), directory


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=() if name == "openvino" else pytest.mark.slow) for name in BACKENDS]
)
def test_service_matches_mmdetection(case, bundle, backend):
    with start_server(bundle[1], runtime=backend, device="cpu", workers=1) as service:
        for image, expected in zip(ENCODED_IMAGES, read_recording()[case]["results"], strict=True):
            detections = service.detect_one(image, threshold=0, offsets=True, detections=0)["detections"]
            columns = ([detection[key] for detection in detections] for key in ("box", "score", "label_id"))
            match_count, detection_count = count_matches(expected, *columns, bundle[0].manifest.spec)
            assert match_count == detection_count
            assert any(detections[0]["sampling"][key] for key in ("layers", "attention", "windows", "bins"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_runtime_matches_eager_model_on_very_small_and_thin_images(case, bundle, backend):
    detector, runtime = load_case(case), load_runtime(bundle[0], ExecutionTarget(backend, "fp32"), threads=1)
    for size in ((190, 3), (20, 128), (1, 1)):
        batch = create_batch([np.asarray(make_image(size=size))], detector.spec.input)
        (expected,), (actual,) = TorchRuntime(detector, detector.output_schema).submit(batch)(), runtime.submit(batch)()
        assert_parity(expected, actual, "fp32", detector.output_schema)


def test_onnx_graphs_use_only_operators_with_cuda_kernels(case, bundle):
    for file in ("model.onnx", "model.fp16.onnx"):
        assert list_operator_types(bundle[1] / file) - CUDA_OPERATOR_TYPES == set()


def test_quantize_model_has_small_error(case, bundle):
    # A GPU host collects this file, and may not have OpenVINO.
    from deformserve.export.runtime.openvino import OpenVinoRuntime, read_model

    detector, model = load_case(case), onnx.load(bundle[1] / "model.onnx")
    pixels, _ = EncodedImage(ENCODED_IMAGES[0], 1 << 30).decode_resized(detector.spec.input)
    batch, plan, schema = (
        create_batch([pixels], detector.spec.input),
        detector.build_quantization_plan(),
        detector.output_schema,
    )
    quantized = quantize_model(model, plan, calibrate_model(model, plan, [batch], threads=1))
    expected = TorchRuntime(detector, schema).submit(batch)()[0]["witness"]
    for runtime in (
        OnnxCpuRuntime(quantized.SerializeToString(), schema, 1),
        OpenVinoRuntime(read_model(quantized), schema, 1),
    ):
        assert 0 < np.abs(runtime.submit(batch)()[0]["witness"] - expected).mean() < 0.2 * np.abs(expected).mean()


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_pt2_passes_the_parity_check_on_a_gpu(case, bundle, precision):
    assert "witness" in verify_artifact(bundle[0], ExecutionTarget("pt2", precision, 0), threads=1)
