"""`train_to_file`, and its resume files."""

import hashlib
import tarfile

import pytest
import torch
from msgspec.structs import replace

from deformserve.models.checkpoint import load_checkpoint
from deformserve.models.errors import DeformserveError
from deformserve.models.spec import InputSpec
from deformserve.models.training import tasks
from deformserve.models.training.initialization import build_paper_spec
from deformserve.models.training.run import TrainingStoppedError
from tests.support.programs import ROOT
from tests.support.shapes import CATEGORY_NAMES
from tests.support.training import load_shapes_dataset, train_in_process, write_edited_labels


@pytest.fixture
def stored_directory(tmp_path):
    """A run of release 0.2.1: its data, its initial and final checkpoints, and its resume file after step 2."""
    with tarfile.open(ROOT / "tests" / "stored" / "release-0.2.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "training"


@pytest.fixture
def requested_specs(stored_directory, monkeypatch):
    """Replace the pretrained detector with the stored run's tiny one, and record each spec that is requested."""
    specs = []

    def load_initial_detector(spec, backbone):
        specs.append(spec)
        detector = load_checkpoint(stored_directory / "initial.safetensors").requires_grad_()
        detector.backbone.stem.requires_grad_(False)
        detector.backbone.stages[0].requires_grad_(False)
        return detector

    monkeypatch.setattr(tasks, "initialize_from_pretrained", load_initial_detector)
    return specs


def assert_final_weights(stored_directory):
    actual, expected = (load_checkpoint(stored_directory / f"{name}.safetensors") for name in ("model", "final"))
    # Rounding depends on the CPU and the torch version. The last step moves a head's weights by about 4e-5.
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("image_index", range(4))
def test_train_to_file_rejects_a_wrong_width_before_the_first_step(annotations_path, tmp_path, caplog, image_index):
    caplog.set_level("INFO")
    path = write_edited_labels(annotations_path, lambda document: document["images"][image_index].update(width=320))
    with pytest.raises(DeformserveError, match=rf"{image_index}\.png .* labels are for 320 x 120"):
        train_in_process(path, tmp_path / "model.safetensors")
    assert "from step" not in caplog.text
    assert list(tmp_path.iterdir()) == []


def test_train_to_file_resumes_a_0_2_1_file_to_its_final_weights(stored_directory, requested_specs, caplog):
    caplog.set_level("INFO")
    train_in_process(stored_directory / "labels.json", stored_directory / "model.safetensors", resume=True)
    assert "from step 2" in caplog.text
    assert_final_weights(stored_directory)


def test_train_to_file_keeps_the_classes_and_anchors_of_a_0_2_1_file(stored_directory, requested_specs):
    def add_duplicate_name_and_rotations(document):
        document["categories"][2]["name"] = "ring"
        for annotation in document["annotations"]:
            annotation["attributes"] = {"rotation": 45}

    # That release kept every listed category and ignored rotations, so these edits would not have changed its weights.
    path = write_edited_labels(stored_directory / "labels.json", add_duplicate_name_and_rotations)
    content = torch.load(resume_path := stored_directory / "model.safetensors.resume")
    content["settings"]["label file's digest"] = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    torch.save(content, resume_path)
    # Stopping rewrites the file in the current format.
    with pytest.raises(TrainingStoppedError, match="after step 3"):
        train_in_process(path, stored_directory / "model.safetensors", resume=True, should_stop=lambda: True)
    train_in_process(path, stored_directory / "model.safetensors", resume=True)
    assert_final_weights(stored_directory)
    box_sizes = load_shapes_dataset(stored_directory / "labels.json").compute_box_sizes(InputSpec(80))
    spec = build_paper_spec("r-fcn", "resnet18", CATEGORY_NAMES, InputSpec(80), box_sizes, False)
    assert requested_specs == [replace(spec, labels=("ring", "cross", "ring"))] * 2

    train_in_process(path, stored_directory / "new.safetensors")
    assert requested_specs[2].labels == ("ring", "cross")
    assert requested_specs[2].proposal_generator.anchors != spec.proposal_generator.anchors


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: torch.save({"format_version": 99}, path), "has format version 99"),
        (lambda path: torch.save({"step": 1}, path), "is corrupt"),
        (lambda path: path.write_bytes(b""), "is corrupt"),
    ],
    ids=["newer", "missing keys", "empty"],
)
def test_train_to_file_rejects_an_unreadable_resume_file(annotations_path, tmp_path, write_file, message):
    write_file(tmp_path / "model.resume")
    with pytest.raises(DeformserveError, match=message):
        train_in_process(annotations_path, tmp_path / "model", resume=True)
