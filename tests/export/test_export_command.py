"""The options and errors of `deformserve export`."""

import numpy as np
import pytest
from msgspec.structs import replace

from deformserve.client.local import LocalDetector
from deformserve.export.accuracy.check import MAX_AP_LOSS
from deformserve.export.bundle import REFERENCE_CASES_FILE, Bundle, read_manifest, write_manifest
from deformserve.export.reference_cases import generate_synthetic_batches, load_reference_cases
from deformserve.export.runtime.load import verify_artifact
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.checkpoint import save_checkpoint
from tests.support.images import encode_image, make_encoded_image, make_image
from tests.support.server import run_cli, start_server
from tests.support.tiny import FAMILIES, SPEC, build_tiny_detector


@pytest.mark.parametrize(("backend", "file"), [("pt2", "model.pt2"), ("torchscript", "model.pt")])
def test_export_replaces_a_bundle_with_the_requested_format_and_size(checkpoint, bundle_copy, backend, file):
    result = run_cli("export", checkpoint, "-o", bundle_copy, "--format", backend, "--size", 200)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in bundle_copy.iterdir()) == ["manifest.json", file, REFERENCE_CASES_FILE]
    with start_server(bundle_copy, max_batch=1) as service:
        assert service.client.get("/v1/models").json()["models"][0]["size"] == 200
        detections = service.detect_one(make_encoded_image(size=(200, 150)), offsets=True, threshold=0)["detections"]
        assert np.array_equal(np.mod(detections[0]["sampling"]["unit"], 8), [0, 0])
    assert f"available targets: {backend}" in run_cli("serve", bundle_copy, "--runtime", "onnx").stderr


def test_export_checks_precisions_on_user_images_and_stores_none(tmp_path):
    save_checkpoint(build_tiny_detector(spec=FAMILIES["faster-rcnn"]), checkpoint := tmp_path / "model.safetensors")
    image_directory, output_directory = tmp_path / "images", tmp_path / "bundle"
    image_directory.mkdir()
    for seed in range(48):
        (image_directory / f"{seed}.JPG").write_bytes(encode_image(make_image(seed), "JPEG"))
    (image_directory / "\x1b[2JThumbs.db").write_bytes(b"not an image")
    (image_directory / ".Trash").mkdir()
    (image_directory / ".Trash" / "deleted.jpg").write_bytes(make_encoded_image())
    result = run_cli("export", checkpoint, "-o", output_directory, "--format", "onnx", "--images", image_directory)
    assert result.returncode == 0, result.stderr
    assert r"\x1b[2JThumbs.db" in result.stderr
    assert "Calibrating int8 on 24 images" in result.stderr
    assert "leaked" not in result.stderr
    np.testing.assert_equal(
        [case.batch.images for case in load_reference_cases(output_directory / REFERENCE_CASES_FILE, SPEC.input)],
        [batch.images for batch in generate_synthetic_batches(SPEC.input)],
    )

    manifest = read_manifest(output_directory)
    ap_losses = {name: loss for artifact in manifest.artifacts for name, loss in artifact.ap_losses.items()}
    assert ap_losses.keys() == {"int8", "fp16"} | ({"bf16"} if ap_losses["int8"] > MAX_AP_LOSS else set())
    assert all(f"{name} loses an estimated {loss:.2f} AP" in result.stderr for name, loss in ap_losses.items())
    checked_precisions = {name for artifact in manifest.artifacts for name in artifact.checked_precisions}
    assert checked_precisions == {name for name, loss in ap_losses.items() if loss <= MAX_AP_LOSS}

    for checked, auto_precision in ((("int8",), "int8"), ((), "fp32")):
        artifacts = [replace(artifact, checked_precisions=checked) for artifact in manifest.artifacts]
        write_manifest(output_directory, manifest.spec, manifest.output_schema, artifacts)
        for requested, expected in (("auto", auto_precision), ("int8", "int8")):
            with LocalDetector(output_directory, device="cpu", precision=requested) as detector:
                assert [worker.precision for worker in detector.model().workers] == [expected]
    # This family's quantized feature map is read directly by ONNX Runtime's pooling overload.
    assert verify_artifact(Bundle.from_directory(output_directory), ExecutionTarget("onnx", "int8"), threads=1)
    assert "AP, so only --precision int8" in run_cli("inspect", output_directory).stdout


def test_export_without_images_has_no_int8_and_no_checked_precision(bundle):
    manifest = read_manifest(bundle)
    assert manifest.find_artifact(ExecutionTarget("onnx", "int8")) is None
    assert not any(artifact.checked_precisions for artifact in manifest.artifacts)


def test_export_names_a_truncated_checkpoint(checkpoint, tmp_path):
    (truncated_path := tmp_path / "truncated.safetensors").write_bytes(checkpoint.read_bytes()[:-9])
    result = run_cli("export", truncated_path, "-o", tmp_path / "bundle")
    assert result.returncode == 1
    assert "truncated.safetensors is not a readable" in result.stderr
