"""Validated labels and their images, as training samples."""

import sys
from collections.abc import Mapping

import numpy as np

from deformserve.models.data.annotations import Id
from deformserve.models.data.images import read_image
from deformserve.models.data.validation import ValidatedLabels
from deformserve.models.errors import DeformserveError, ImageError
from deformserve.models.spec import InputSpec
from deformserve.models.training.batches import CROWD_LABEL, Sample


class DetectionDataset:
    def __init__(
        self, labels: ValidatedLabels, label_by_category_id: Mapping[Id, int], *, max_pixels: int = sys.maxsize
    ) -> None:
        self._images, self._max_pixels = labels.images, max_pixels
        # For each image: x1, y1, x2, y2 normalized to 0..1, and the label.
        self._objects: list[list[tuple[float, float, float, float, int]]] = [[] for _ in labels.images]
        for image_index, category_id, (x, y, width, height), _, is_crowd in labels.objects:
            corners = np.divide([x, y, x + width, y + height], labels.images[image_index].size * 2)
            x1, y1, x2, y2 = corners.clip(0, 1)
            label = CROWD_LABEL if is_crowd else label_by_category_id[category_id]
            self._objects[image_index].append((x1, y1, x2, y2, label))

    def __len__(self) -> int:
        return len(self._images)

    def compute_box_sizes(self, spec: InputSpec) -> list[float]:
        """Return the square root of each box's area, in input pixels. Crowds are excluded."""
        return [
            spec.long_side * ((x2 - x1) * (y2 - y1) * min(image.size) / max(image.size)) ** 0.5
            for image, objects in zip(self._images, self._objects, strict=True)
            for x1, y1, x2, y2, label in objects
            if label != CROWD_LABEL
        ]

    def load_sample(self, image_index: int, spec: InputSpec) -> Sample:
        """Decode an image, and resize it and its boxes according to `spec`."""
        path, validated_size = self._images[image_index]
        try:
            pixels, size = read_image(path, spec, max_pixels=self._max_pixels)
        except ImageError as error:
            raise DeformserveError(f"{path} changed during the run: {error}") from error
        if size != validated_size:
            raise DeformserveError(f"{path} changed during the run: its size was {validated_size}, and is now {size}")
        objects = np.array(self._objects[image_index]).reshape(-1, 5)
        return Sample(pixels, objects[:, :4] * (pixels.shape[1::-1] * 2), objects[:, 4].astype(np.int64))
