"""What the parity check accepts and rejects."""

import numpy as np
import pytest

from deformserve.export.bundle import REFERENCE_CASES_FILE, read_manifest
from deformserve.export.parity import ParityError
from deformserve.export.reference_cases import load_reference_cases
from deformserve.export.runtime.load import load_runtime
from deformserve.export.runtime.target import ExecutionTarget
from tests.support.bundles import corrupt_weight
from tests.support.parity import assert_parity, make_resized_images, run_eager
from tests.support.tiny import FAMILIES, SPEC, build_tiny_detector


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("weight_name", "transform", "output_name"),
    [
        ("proposal_generator.cls_score.bias", lambda bias: bias + np.array([0, 0, 0, 30], bias.dtype), "scores"),
        ("neck.blocks.2.offset.weight", lambda weight: weight[::-1].copy(), "neck.blocks.2.offsets"),
        ("roi_head.out.bias", lambda bias: bias * np.nan, "boxes"),
    ],
    ids=["no detections", "wrong offsets", "not finite"],
)
def test_parity_check_names_the_output_that_differs(bundle_copy, precision, weight_name, transform, output_name):
    target = ExecutionTarget("onnx", precision)
    file = read_manifest(bundle_copy).find_artifact(target).file
    corrupt_bundle = corrupt_weight(bundle_copy, file, weight_name, transform)
    with pytest.raises(ParityError, match=f"`{output_name}`"):
        load_runtime(corrupt_bundle, target, threads=1)


def test_parity_check_accepts_reordered_detections(bundle):
    expected = load_reference_cases(bundle / REFERENCE_CASES_FILE, SPEC.input)[0].expected[0]
    expected["scores"][:] = 0.5
    names = "boxes", "scores", "labels", "bins.regular", "bins.shifted"
    reordered = expected | {name: expected[name][::-1] for name in names}
    assert_parity(expected, reordered, "fp32", read_manifest(bundle).output_schema)


def test_parity_check_accepts_another_nms_selection_among_tied_scores():
    detector = build_tiny_detector(spec=FAMILIES["faster-rcnn"])
    expected, other = run_eager(detector, make_resized_images(2))
    expected["scores"][3:] = expected["scores"][3]
    actual = expected | {name: np.concatenate([expected[name][:3], other[name][3:]]) for name in ("boxes", "labels")}
    assert_parity(expected, actual, "fp32", detector.output_schema)


def test_parity_report_has_one_row_for_each_tolerance_class(bundle):
    for artifact in read_manifest(bundle).artifacts:
        assert list(artifact.parity) == ["bins", "boxes", "counts", "labels", "masks", "offsets", "scores"]
