"""One small model of each MMDetection family, against the detections that the real library recorded for it."""

from functools import cache

import numpy as np
import pytest
import torch

from deformserve.export.bundle import REFERENCE_CASES_FILE, write_manifest
from deformserve.export.exporters.torchscript import save_torchscript
from deformserve.export.parity import check_parity
from deformserve.export.reference_cases import ReferenceCase, create_batch
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.export.torchscript import load_torchscript
from deformserve.models.checkpoint import load_checkpoint, save_checkpoint
from deformserve.models.precision import set_precision
from deformserve.models.preprocessing.decode import EncodedImage
from tests.support.mmdetection import count_matches, run_detector
from tests.support.parity import assert_parity
from tests.support.zoo import ENCODED_IMAGES, VERSION_2_CASES, VERSION_3_CASES, load_case, read_recording

for_each_family = pytest.mark.parametrize("case", VERSION_3_CASES)


def run_batch(model, detector, images):
    return TorchRuntime(model, detector.output_schema).submit(create_batch(images, detector.spec.input))()


@cache
def create_reference_case(case):
    """Return a batch of two images, with the outputs that each gives alone."""
    detector = load_case(case)
    pixels, _ = EncodedImage(ENCODED_IMAGES[0], 1 << 30).decode_resized(detector.spec.input)
    images = [pixels, 255 - pixels[::-1]]
    expected = [run_batch(detector, detector, [image])[0] for image in images]
    return ReferenceCase(create_batch(images, detector.spec.input), expected)


@pytest.mark.parametrize("case", VERSION_3_CASES + VERSION_2_CASES)
def test_imported_detector_matches_mmdetection(case):
    detector = load_case(case)
    for image, expected in zip(ENCODED_IMAGES, read_recording()[case]["results"], strict=True):
        pixels, original_size = EncodedImage(image, 1 << 30).decode_resized(detector.spec.input)
        boxes, scores, labels = (tensor.numpy() for tensor in run_detector(detector, pixels))
        boxes = detector.spec.input.compute_resize(*original_size).map_to_original(boxes)
        match_count, detection_count = count_matches(expected, boxes, scores, labels, detector.spec)
        assert match_count == detection_count >= 5


@for_each_family
def test_torchscript_of_a_saved_checkpoint_gives_each_image_of_a_batch_its_own_result(case, tmp_path):
    save_checkpoint(load_case(case), tmp_path / "checkpoint")
    detector, (batch, expected_outputs) = load_checkpoint(tmp_path / "checkpoint"), create_reference_case(case)
    save_torchscript(detector, tmp_path / "model.pt")
    with torch.jit.optimized_execution(False):
        actual_outputs = run_batch(load_torchscript(tmp_path / "model.pt"), detector, batch.images)
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        assert_parity(expected, actual, "fp32", detector.output_schema)


@for_each_family
def test_detector_has_no_data_dependent_shape_or_host_synchronization(case):
    batch, expected_outputs = create_reference_case(case)
    meta_outputs = load_case(case).to("meta")(
        *(torch.tensor(array, device="meta") for array in batch.build_inputs().values())
    )
    assert [output.shape[1:] for output in meta_outputs] == [array.shape for array in expected_outputs[0].values()]


@pytest.mark.slow
@for_each_family
def test_fp16_passes_the_parity_check_and_keeps_coordinates_in_fp32(case):
    set_precision(detector := load_case(case), torch.float16)
    reference_case, schema = create_reference_case(case), detector.output_schema
    check_parity(TorchRuntime(detector, schema), ExecutionTarget("pt2", "fp16"), [reference_case])
    outputs = detector.predict(*map(torch.from_numpy, reference_case.batch.build_inputs().values()))
    names = [output.name for output in schema.outputs if output.tolerance_class in ("boxes", "scores", "points")]
    assert {outputs[name].dtype for name in names} == {torch.float32}


@for_each_family
def test_detector_propagates_nan_logits_to_scores(case):
    detector = load_case(case)
    *_, bias = (parameter for name, parameter in detector.named_parameters() if name.endswith("cls_score.bias"))
    bias[0] = torch.nan
    assert np.isnan(run_batch(detector, detector, create_reference_case(case).batch.images[:1])[0]["scores"]).all()


@for_each_family
def test_manifest_round_trip_keeps_spec_and_output_schema(case, tmp_path):
    detector = load_case(case)
    (tmp_path / REFERENCE_CASES_FILE).touch()
    manifest = write_manifest(tmp_path, detector.spec, detector.output_schema, []).manifest
    assert (manifest.spec, manifest.output_schema) == (detector.spec, detector.output_schema)
