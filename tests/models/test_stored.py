"""Compatibility with earlier releases. Each sample is a tiny checkpoint, and the bundle exported from it."""

import tarfile

import pytest

from deformserve.export.bundle import REFERENCE_CASES_FILE, Bundle, read_manifest
from deformserve.export.parity import check_parity
from deformserve.export.reference_cases import load_reference_cases
from deformserve.export.runtime.load import verify_artifact
from deformserve.export.runtime.pytorch import TorchRuntime
from deformserve.export.runtime.target import ExecutionTarget
from deformserve.models.checkpoint import load_checkpoint
from deformserve.models.migrations import migrate_manifest
from tests.support.images import make_encoded_image
from tests.support.programs import ROOT
from tests.support.server import start_server
from tests.support.targets import needs_gpu

DIGESTS = {
    "format-1": "4e8f5a3a20f7b9e7844e160d1f2ac050972ec829e65706d900fe48a710faf436",
    "format-2/default": "aadd9322f37be7665a6dab79c18285c98000aca87241b7fb64e4a73328bd7f3b",
    "format-2/spp-net": "99ed779f70db5821332ccf046adabf589d3fb5ad9bc3c478885ca38928b36d11",
    "format-2/r-fcn": "9ce641985a27731ca1c95aaa076ba39573f81846fd01f15e9af7d9248e09192e",
    "format-2/cascade": "3080fcb84caf20d29b0796f06ffdd386ffacc1112eb181684402a5f974b10b08",
    "format-2/atss": "2637567fdee60613b7d4e3fddac60bae2e9821bb3cb47f1c7f690b423327d838",
    "format-3/default": "e7894e3004ecd97f16497a7d692fb4630811911907fe6c6a679904bcb13a31db",
    "format-3/spp-net": "966aec9adeb3886127ecc8a3e3529c985d041839282504153bf72f4ea494c082",
    "format-4/cascade": "8da3a6ce067965641e43bfaf5f2c75b47095a37d45a25380ebb9521402a3247d",
    "format-5/faster-rcnn": "1f481b0b58416524e65df9292e5d6d5a9cf4d18a0daf21a712afcc7e576504dc",
    "format-6/deformable-detr": "36e53a3d568ec6d5e3b3cc3318f46cf74ecf8407e51f2b5c789e91d1213a783e",
    "release-0.2.1/faster-rcnn": "4c80388d50f6164815f6b56ad2938c0867f6d2657b78237983b9fe45a801a9c3",
}
for_all_samples = pytest.mark.parametrize("sample", DIGESTS)


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    for archive_name in {sample.partition("/")[0] for sample in DIGESTS}:
        with tarfile.open(ROOT / "tests" / "stored" / f"{archive_name}.tar.xz") as archive:
            archive.extractall(directory / archive_name, filter="data")
    return directory


@for_all_samples
def test_stored_bundle_keeps_its_digest_and_matches_reference_outputs(sample_directory, sample):
    bundle = Bundle.from_directory(sample_directory / sample / "bundle")
    assert bundle.manifest.digest == DIGESTS[sample]
    for artifact in bundle.manifest.artifacts:
        assert "boxes" in verify_artifact(bundle, ExecutionTarget(artifact.format, artifact.precisions[0]), threads=1)


@pytest.mark.parametrize(
    ("sample", "runtime", "bin_counts"),
    [
        ("format-1", "onnx", [64] * 3),
        ("format-1", "torchscript", [64] * 3),
        ("format-2/cascade", "torchscript", [9] * 12),
    ],
)
def test_stored_bundle_is_served_with_its_offsets(sample_directory, sample, runtime, bin_counts):
    with start_server(sample_directory / sample / "bundle", runtime=runtime, precision="fp32", device="cpu") as service:
        response = service.detect(make_encoded_image(), threshold=0, offsets=True).json()
    assert response["digest"] == DIGESTS[sample]
    (result,) = response["results"]
    assert [len(detection["sampling"]["bins"]["shifted"]) for detection in result["detections"]] == bin_counts


@pytest.mark.parametrize(("requested", "expected"), [("auto", "fp32"), ("int8", "int8")])
def test_stored_opt_in_int8_is_served_only_when_requested(sample_directory, requested, expected):
    """The manifest lists int8 under `on_request`, with a match rate of 83%."""
    bundle = sample_directory / "release-0.2.1" / "faster-rcnn" / "bundle"
    with start_server(bundle, "--precision", requested, device="cpu", workers=1) as service:
        (worker,) = service.client.get("/v1/models").json()["models"][0]["workers"]
        assert (worker["runtime"], worker["precision"]) == ("onnx", expected)
        assert service.detect_one(make_encoded_image(), threshold=0)["detections"]
        assert "Skipping" not in service.read_log()


@pytest.mark.parametrize(
    ("int8_fields", "expected"),
    [({}, ["fp16", "int8"]), ({"agreement": 0.98}, ["int8"]), ({"agreement": 0.97}, []), (None, [])],
    ids=["default detector", "int8 passed", "int8 failed", "no int8"],
)
def test_migration_marks_only_the_precisions_that_were_checked(int8_fields, expected):
    artifacts = [{"runtime": "pt2", "precisions": ["fp32", "fp16", "bf16"]}]
    if int8_fields is not None:
        artifacts.append({"runtime": "onnx", "precisions": ["int8"]} | int8_fields)
    migrate_manifest({"format_version": 4, "spec": {"trunk": None}, "graphs": artifacts})
    assert [precision for artifact in artifacts for precision in artifact["checked_precisions"]] == expected


def test_stored_format_1_artifacts_may_saturate(sample_directory):
    """Format 1 does not store the flag, and its int8 weights were not limited."""
    assert all(artifact.may_saturate for artifact in read_manifest(sample_directory / "format-1" / "bundle").artifacts)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("sample", [sample for sample in DIGESTS if sample != "format-5/faster-rcnn"])
def test_stored_torchscript_passes_the_parity_check_on_a_gpu(sample_directory, sample):
    bundle = Bundle.from_directory(sample_directory / sample / "bundle")
    assert "boxes" in verify_artifact(bundle, ExecutionTarget("torchscript", "fp16", 0), threads=1)


@for_all_samples
def test_stored_checkpoint_matches_reference_outputs(sample_directory, sample):
    detector = load_checkpoint(sample_directory / sample / "checkpoint.safetensors")
    cases = load_reference_cases(sample_directory / sample / "bundle" / REFERENCE_CASES_FILE, detector.spec.input)
    assert cases
    check_parity(TorchRuntime(detector, detector.output_schema), ExecutionTarget("torchscript", "fp32"), cases)
