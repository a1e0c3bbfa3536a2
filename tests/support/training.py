"""A small training run, for tests that train in their own process."""

import json

from deformserve.models.data.validation import load_validated_labels
from deformserve.models.training.config import TrainingConfig
from deformserve.models.training.dataset import DetectionDataset
from deformserve.models.training.run import train_to_file

# The options of the run that is stored in release-0.2.1.tar.xz.
CONFIG = TrainingConfig(
    family="r-fcn", backbone="resnet18", long_side=80, disable_offsets=False, steps=4, batch_size=2,
    learning_rate=3e-4, seed=7, horizontal_flip=True,
)  # fmt: skip


def train_in_process(annotations_path, output_path, **options):
    train_to_file(CONFIG, annotations_path, annotations_path.parent, output_path, device_name="cpu", **options)


def load_shapes_dataset(annotations_path):
    """Return the dataset for an annotation file from `write_shapes`."""
    return DetectionDataset(load_validated_labels(annotations_path, annotations_path.parent), {1: 0, 2: 1, 3: 2})


def write_edited_labels(annotations_path, edit_document):
    """Write an edited copy of an annotation file to the same directory, and return its path."""
    edit_document(document := json.loads(annotations_path.read_text()))
    (path := annotations_path.with_name("edited.json")).write_text(json.dumps(document))
    return path
