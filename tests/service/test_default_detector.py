"""The default detector, from a first start with an empty cache. It downloads the hub's weights once."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from deformserve.export.bundle import read_manifest
from deformserve.export.default import compute_default_bundle_name
from deformserve.export.runtime.backends import BACKENDS
from tests.support.accuracy import MAX_AP_LOSS, REFERENCE_AP
from tests.support.images import SHARED_DIRECTORY, make_encoded_image, requires_shared_data
from tests.support.server import run_cli, start_server

# Each backend requires another export of the full-size detector.
RUNTIMES = [pytest.param(name, marks=() if name == "pt2" else pytest.mark.slow) for name in BACKENDS]

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cache_directory(run_directory):
    # An existing cache avoids the export.
    return os.environ.get("DEFORMSERVE_CACHE") or run_directory / "cache"


@pytest.fixture(scope="module")
def default_service(cache_directory):
    with start_server(cache=cache_directory) as service:
        yield service


def test_serve_with_a_populated_cache_needs_no_network_and_no_export(
    default_service, cache_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with start_server(cache=cache_directory, max_batch=1) as service:
        assert "export" not in service.read_log()
        expected_digest = default_service.detect(make_encoded_image()).json()["digest"]
        assert service.detect(make_encoded_image()).json()["digest"] == expected_digest


def test_serve_with_an_empty_cache_and_no_network_reports_the_download_error(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    result = run_cli("serve", "--port", 0, cache=tmp_path)
    assert (result.returncode, "could not download" in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_serve_exports_only_the_artifact_that_it_runs(default_service, cache_directory):
    (worker, *_) = default_service.client.get("/v1/models").json()["models"][0]["workers"]
    name = f"{worker['runtime']}-{worker['precision']}-{worker['device'].partition(':')[0]}"
    (artifact,) = read_manifest(directory := Path(cache_directory, compute_default_bundle_name(), name)).artifacts
    assert {path.name for path in directory.iterdir()} == {"manifest.json", "probes.npz", artifact.file}
    assert "Skipping" not in default_service.read_log()
    assert "leaked" not in default_service.read_log()


@requires_shared_data
def test_default_detector_detects_the_person_in_every_image_encoding(default_service):
    for path in sorted((SHARED_DIRECTORY / "images" / "ok").iterdir()):
        detections = default_service.detect_one(path.read_bytes())["detections"]
        # The dithered one-bit copy has a second, wider person, whose score ties with this one's.
        person_boxes = [
            detection["box"] for detection in detections if (detection["label"], detection["label_id"]) == ("person", 1)
        ]
        assert np.abs(np.array(person_boxes) - [21, 13, 364, 382]).max(1).min() <= 25, path.name


@requires_shared_data
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_default_detector_matches_expected_detections_in_fp32(cache_directory, runtime):
    device = "auto" if "cuda" in BACKENDS[runtime].priorities else "cpu"
    with start_server(cache=cache_directory, runtime=runtime, precision="fp32", device=device, max_batch=1) as service:
        for name, expected in json.loads((SHARED_DIRECTORY / "default-model" / "expected.json").read_text()).items():
            detections = service.detect_one((SHARED_DIRECTORY / name).read_bytes(), threshold=0.15)["detections"]
            for key, tolerance in (("label_id", 0), ("score", 0.001), ("box", 0.1)):
                actual_values = [detection[key] for detection in detections]
                expected_values = [detection[key] for detection in expected]
                np.testing.assert_allclose(actual_values, expected_values, rtol=0, atol=tolerance)


@requires_shared_data
def test_default_detector_keeps_its_ap_with_default_settings(default_service):
    coco_directory = SHARED_DIRECTORY / "coco"
    result = run_cli(
        "eval",
        "--annotations",
        coco_directory / "val.json",
        "--images",
        coco_directory / "val",
        "--url",
        default_service.url,
    )
    assert json.loads(result.stdout)["AP"] == pytest.approx(REFERENCE_AP, abs=MAX_AP_LOSS)
