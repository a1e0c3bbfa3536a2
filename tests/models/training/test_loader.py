"""Sample order, augmentation and the loader's workers."""

import multiprocessing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models.errors import DeformserveError
from deformserve.models.spec import InputSpec
from deformserve.models.training.loader import open_batch_loader
from deformserve.models.training.sampling import SampleKey, load_augmented_sample, sample_batch_indices
from tests.support.images import make_encoded_image
from tests.support.shapes import write_shapes
from tests.support.training import CONFIG, load_shapes_dataset, write_edited_labels


@given(st.integers(0, 3), st.integers(0, 99))
def test_augmentation_keeps_boxes_on_their_objects(annotations_path, image_index, position):
    path = write_edited_labels(annotations_path, lambda document: [image.pop("width") for image in document["images"]])
    dataset = load_shapes_dataset(path)
    original = dataset.load_sample(image_index, InputSpec(160))
    augmented = load_augmented_sample(dataset, SampleKey(image_index, position), InputSpec(200), 0, True)

    def compute_mean_colors(sample):
        return [sample.pixels[y1:y2, x1:x2].mean((0, 1)) for x1, y1, x2, y2 in sample.boxes.round().astype(int)]

    np.testing.assert_allclose(compute_mean_colors(augmented), compute_mean_colors(original), atol=8)


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 9))
def test_sample_batch_indices_uses_each_image_once_per_epoch(image_count, batch_size, seed):
    batches = (sample_batch_indices(image_count, seed, step, batch_size) for step in range(2 * image_count))
    indices = [key.image_index for batch in batches for key in batch]
    assert sorted(indices[:image_count]) == sorted(indices[image_count : 2 * image_count]) == list(range(image_count))


@pytest.mark.parametrize(
    ("change_file", "error_class", "pattern"),
    [
        (lambda path: path.unlink(), FileNotFoundError, r"^\[Errno 2\] .*/2\.png'$"),
        (lambda path: path.write_bytes(b""), DeformserveError, r"^.*/2\.png changed during the run: .*$"),
        (lambda path: path.write_bytes(make_encoded_image(0, (9, 9))), DeformserveError, r"^.*is now \(9, 9\)$"),
    ],
    ids=["deleted", "corrupt", "resized"],
)
def test_loader_raises_a_workers_error_unchanged_and_stops_its_workers(tmp_path, change_file, error_class, pattern):
    dataset = load_shapes_dataset(write_shapes(tmp_path, 4, seed=0))
    change_file(tmp_path / "2.png")
    other_children = set(multiprocessing.active_children())
    with pytest.raises(error_class, match=pattern), open_batch_loader(dataset, InputSpec(640), CONFIG, 0) as batches:
        list(batches)
    assert set(multiprocessing.active_children()) <= other_children
