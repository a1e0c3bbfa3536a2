"""Checkpoints that MMDetection itself saved, against its own outputs. They are in the shared test data."""

import json

import numpy as np
import pytest
import torch

from deformserve.client.local import LocalDetector
from deformserve.export import parity
from deformserve.export.build import build_bundle
from deformserve.export.bundle import Bundle
from deformserve.export.reference_cases import ReferenceCase, generate_synthetic_batches
from deformserve.export.runtime.backends import BACKENDS
from deformserve.export.runtime.load import verify_artifact
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.importers.load import load_detector
from deformserve.models.precision import set_precision
from deformserve.models.preprocessing.decode import EncodedImage
from tests.support.images import SHARED_DIRECTORY, requires_shared_data
from tests.support.mmdetection import assert_detections_match, run_detector
from tests.support.server import run_cli, start_server
from tests.support.targets import needs_gpu

pytestmark = requires_shared_data

FIXTURE_DIRECTORY = SHARED_DIRECTORY / "mmdetection"
CASES_WITH_CONFIG_FILE = ["faster_rcnn_dconv_weights_only", "v2_config_with_base"]
CASES = [
    *("faster_rcnn_dconv", "faster_rcnn_mdconv_group4_caffe", "cascade_rcnn_resnext_dconv", "atss_dconv"),
    *("gfl_dconv", "v2_faster_rcnn_dconv", "v2_early_faster_rcnn_mdconv", *CASES_WITH_CONFIG_FILE),
]
DETECTION_FIELDS = "box", "score", "label_id"


def read_expected_detections(case):
    """Yield each encoded image of `case`, with MMDetection's boxes, scores and labels for it."""
    for name, expected in json.loads((FIXTURE_DIRECTORY / case / "expected.json").read_text())["images"].items():
        image = (FIXTURE_DIRECTORY / "images" / name).read_bytes()
        yield image, [expected[key] for key in ("boxes", "scores", "labels")]


def load_case(case):
    config_path = FIXTURE_DIRECTORY / case / "config.py" if case in CASES_WITH_CONFIG_FILE else None
    return load_detector(FIXTURE_DIRECTORY / case / "checkpoint.pth", config_path)


@pytest.mark.parametrize("case", CASES)
def test_imported_detector_matches_mmdetection(case):
    detector = load_case(case)
    assert detector.spec.labels[0].isalpha()
    for image, expected in read_expected_detections(case):
        pixels, original_size = EncodedImage(image, 1 << 30).decode_resized(detector.spec.input)
        boxes, scores, labels = run_detector(detector, pixels)
        boxes = detector.spec.input.compute_resize(*original_size).map_to_original(boxes.double().numpy())
        assert_detections_match((boxes, scores, labels), expected)


@pytest.mark.parametrize("case", CASES)
def test_parity_check_accepts_fp16_rounding_and_rejects_wrong_scores(case):
    detector, target = load_case(case), ExecutionTarget("pt2", "fp16")
    runtime = TorchRuntime(detector, detector.output_schema)
    reference_cases = [
        ReferenceCase(batch, runtime.submit(batch)()) for batch in generate_synthetic_batches(detector.spec.input)
    ]
    set_precision(detector, torch.float16)
    assert "witness" in parity.check_parity(runtime, target, reference_cases)
    # The raw predictions do not reveal a fault after the logits.
    for _, batch_outputs in reference_cases:
        for expected in batch_outputs:
            actual = expected | {"scores": np.where(expected["scores"] > 0, expected["scores"] + 0.05, 0)}
            error, limit = parity.compute_output_errors(
                expected, actual, parity.TOLERANCES["fp16"], detector.output_schema
            )["scores"]
            assert error > limit


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_imported_detector_matches_mmdetection_over_http_on_every_backend(case, tmp_path):
    options = ["--config", FIXTURE_DIRECTORY / case / "config.py"] if case in CASES_WITH_CONFIG_FILE else []
    process = run_cli("export", FIXTURE_DIRECTORY / case / "checkpoint.pth", "-o", tmp_path / "bundle", *options)
    assert (process.returncode, "model.fp16.onnx" in process.stdout) == (0, True), process.stderr
    for backend in BACKENDS:
        with start_server(tmp_path / "bundle", runtime=backend, precision="fp32", workers=1, max_batch=1) as service:
            for image, expected in read_expected_detections(case):
                detections = service.detect_one(image, threshold=0)["detections"]
                actual = [[detection[field] for detection in detections] for field in DETECTION_FIELDS]
                assert_detections_match(actual, expected)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_imported_detector_matches_mmdetection_on_a_gpu_and_passes_parity_in_fp16(case, tmp_path):
    build_bundle(load_case(case), tmp_path, ["pt2"])
    assert "witness" in verify_artifact(Bundle.from_directory(tmp_path), ExecutionTarget("pt2", "fp16", 0), threads=1)
    with LocalDetector(tmp_path, device="cuda:0", precision="fp32") as detector:
        for image, expected in read_expected_detections(case):
            detections = detector.detect(image, threshold=0).detections
            actual = [[getattr(detection, field) for detection in detections] for field in DETECTION_FIELDS]
            assert_detections_match(actual, expected)


def test_import_accepts_a_dyhead_checkpoint():
    assert load_case("refused_atss_dyhead").spec.family == "DyHead"


def test_import_accepts_the_regression_checkpoints(caplog):
    directory = SHARED_DIRECTORY / "regressions" / "checkpoints"
    actual, expected = load_detector(directory / "averaged_copies.pth"), load_case("v2_faster_rcnn_dconv")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert load_detector(directory / "fewer_names.pth").spec.labels == ("cat", "cup", "helmet", "3", "4")
    assert "3 classes are named, but num_classes is 5" in caplog.text
