"""Sample order and augmentation. A batch depends only on the seed and the step, so a run resumes exactly."""

from typing import NamedTuple

import numpy as np

from deformserve.models.spec import InputSpec
from deformserve.models.training.batches import Sample
from deformserve.models.training.dataset import DetectionDataset

_SCALE_RANGE = 0.8, 1.2


class SampleKey(NamedTuple):
    image_index: int
    position: int
    """The number of samples that precede this one in the run."""


def sample_batch_indices(image_count: int, seed: int, step: int, batch_size: int) -> list[SampleKey]:
    """Return the keys of the batch at `step`. Each epoch is a permutation of all images."""
    positions = range(step * batch_size, (step + 1) * batch_size)
    epochs = {position // image_count for position in positions}
    permutations = {epoch: np.random.default_rng([seed, epoch]).permutation(image_count) for epoch in epochs}
    return [
        SampleKey(int(permutations[position // image_count][position % image_count]), position)
        for position in positions
    ]


def load_augmented_sample(
    dataset: DetectionDataset, key: SampleKey, spec: InputSpec, seed: int, horizontal_flip: bool
) -> Sample:
    """Load a sample at a random scale. If `horizontal_flip` is true, flip it with probability 0.5."""
    rng = np.random.default_rng([seed, key.position, 1])
    long_side = round(spec.long_side * rng.uniform(*_SCALE_RANGE))
    sample = dataset.load_sample(key.image_index, spec.with_long_side(long_side))
    if horizontal_flip and rng.random() < 0.5:
        width = sample.pixels.shape[1]
        boxes = sample.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
        return Sample(sample.pixels[:, ::-1], boxes, sample.labels)
    return sample
