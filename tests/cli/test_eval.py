"""`deformserve eval`, as a process."""

import json

import pytest

from tests.support.images import make_encoded_image
from tests.support.server import run_cli
from tests.support.shapes import write_shapes
from tests.support.tiny import SPEC


@pytest.fixture
def document(service, tmp_path):
    """The model's own detections, with different ids and category spellings, so the expected AP is 100."""
    names = [name.upper().replace(" ", "_") for name in reversed(SPEC.labels)]
    images, annotations = [], []
    for seed in range(3):
        (tmp_path / f"{seed}.png").write_bytes(make_encoded_image(seed))
        images.append({"id": seed, "file_name": f"{seed}.png", "width": 160, "height": 120})
        for detection in service.detect_one(make_encoded_image(seed), threshold=0)["detections"]:
            x1, y1, x2, y2 = detection["box"]
            box, category_id = [x1, y1, x2 - x1, y2 - y1], 2 - detection["label_id"]
            annotations.append({"id": len(annotations), "image_id": seed, "category_id": category_id, "bbox": box})
    categories = [{"id": index, "name": name} for index, name in enumerate([*names, "unicorn"])]
    return {"images": images, "annotations": annotations, "categories": categories}


def run_eval(document, directory, *arguments, encoding="utf-8"):
    (directory / "labels.json").write_text(json.dumps(document), encoding)
    return run_cli("eval", "--annotations", directory / "labels.json", "--images", directory, *arguments)


def test_eval_matches_categories_by_name_locally_and_remotely(document, tmp_path, service, bundle):
    local_process = run_eval(document, tmp_path, "--bundle", bundle, "--precision", "fp32", "--device", "cpu")
    remote_process = run_eval(document, tmp_path, "--url", service.url, encoding="utf-16")
    for process in (local_process, remote_process):
        report = json.loads(process.stdout)
        assert (report["images"], report["AP"], report["unmatched_categories"]) == (3, 100, ["unicorn"])
        assert "3/3" in process.stderr


def test_eval_gives_zero_ap_for_misplaced_boxes(document, tmp_path, service):
    for annotation in document["annotations"]:
        annotation["bbox"] = [150, 0, 2, 2]
    assert json.loads(run_eval(document, tmp_path, "--url", service.url).stdout)["AP"] == 0


@pytest.mark.parametrize(
    ("corrupt_document", "expected_message"),
    [
        (lambda document: document["images"][1].update(file_name="gone.png"), "gone.png is labeled"),
        (lambda document: document["images"][1].update(width=120, height=160), "EXIF orientation"),
        (lambda document: document["images"][1].update(file_name="labels.json"), "labels.json: expected an image"),
        (lambda document: document["annotations"][0].update(image_id=77), "image 77"),
        (lambda document: document.pop("categories"), "`categories`"),
        (
            lambda document: [annotation.update(iscrowd=1) for annotation in document["annotations"]],
            "every object is a crowd",
        ),
        (
            lambda document: [annotation.update(category_id=3) for annotation in document["annotations"]],
            "labels: ['unicorn']",
        ),
    ],
)
def test_eval_rejects_labels_that_would_give_a_wrong_score(
    document, tmp_path, service, corrupt_document, expected_message
):
    corrupt_document(document)
    process = run_eval(document, tmp_path, "--url", service.url)
    assert (process.returncode, process.stdout) == (1, "")
    assert expected_message in process.stderr


def test_eval_handles_non_ascii_names_in_an_ascii_locale(tmp_path, service, monkeypatch):
    document = json.loads(write_shapes(tmp_path / "shapes", 1, seed=0).read_text())
    (tmp_path / "é.png").write_bytes(make_encoded_image())
    document["images"][0]["file_name"], document["categories"][0]["name"] = "é.png", SPEC.labels[0]
    document |= {"images": document["images"][:1], "annotations": [{"image_id": 0, "category_id": 1, "bbox": [9] * 4}]}
    document["categories"][1]["name"] = "猫"
    (path := tmp_path / "labels.json").write_text(json.dumps(document))
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    process = run_cli("eval", "--annotations", path, "--images", tmp_path, "--url", service.url)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["unmatched_categories"] == ["猫", "triangle"]
