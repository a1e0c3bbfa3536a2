"""Estimates the AP that a reduced precision loses, from unlabeled images.

With fp32's detections as the labels, a precision's *deviation* is 100 minus its AP. That is many times its real loss,
because fp32 has errors of its own, and a different choice among near ties is as often better as worse. fp32's deviation
on slightly rescaled images measures those errors. Independent errors add in quadrature, so the loss is proportional to
the squared ratio of the two deviations.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from deformserve.export.runtime.batch import Batch, Outputs, Runtime
from deformserve.models.data.average_precision import CocoObject, evaluate_objects
from deformserve.models.outputs import BOXES, COUNTS, LABELS, SCORES
from deformserve.models.preprocessing.padding import compute_batch_padded_size
from deformserve.models.spec import DetectorSpec

MIN_OBJECT_COUNT = 100
# It changes every feature map cell, and few objects become too small to detect.
_RESCALE_FACTOR = 0.9
# In AP points. It is fitted to the measured losses in docs/export.md.
_LOSS_AT_EQUAL_DEVIATION = 4.0


def _rescale_image(image: NDArray[Any]) -> NDArray[Any]:
    height, width, _ = image.shape
    size = max(1, round(width * _RESCALE_FACTOR)), max(1, round(height * _RESCALE_FACTOR))
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


class ApLossEstimator:
    def __init__(self, fp32_runtime: Runtime, images: Sequence[NDArray[Any]], spec: DetectorSpec) -> None:
        """Run `fp32_runtime` on each of `images`, which are RGB uint8 [height, width, 3] and resized."""
        self._fp32_runtime, self._images, self._spec = fp32_runtime, images, spec
        self._labels = self._detect_objects(fp32_runtime, images, spec.threshold)
        self.object_count = len(self._labels)

    @cached_property
    def _fp32_deviation(self) -> float:
        return self._compute_deviation(self._fp32_runtime, list(map(_rescale_image, self._images)))

    def estimate_loss(self, runtime: Runtime) -> float:
        """Return the loss of `runtime`, in AP points. It is meaningful from an `object_count` of `MIN_OBJECT_COUNT`."""
        deviation = self._compute_deviation(runtime, self._images)
        ratio = deviation / max(self._fp32_deviation, 0.01)
        # Even if fp32 has no errors, the loss is only the deviation.
        return round(min(_LOSS_AT_EQUAL_DEVIATION * ratio**2, deviation), 2)

    def _detect_objects(self, runtime: Runtime, inputs: Sequence[NDArray[Any]], threshold: float) -> list[CocoObject]:
        """Return the detections in `inputs` from a score of `threshold`, in the pixels of the estimator's images."""
        spec = self._spec.input
        waits = [runtime.submit(Batch([input], compute_batch_padded_size([input], spec), [False])) for input in inputs]
        objects = []
        for image_index, (wait, image, input) in enumerate(zip(waits, self._images, inputs, strict=True)):
            outputs: Outputs = wait()[0]
            corners = outputs[BOXES.name].reshape(-1, 2, 2) * np.divide(image.shape[1::-1], input.shape[1::-1])
            boxes = np.concatenate([corners[:, 0], corners[:, 1] - corners[:, 0]], 1)
            for index in range(outputs[COUNTS.name].item()):
                score, label = outputs[SCORES.name][index].item(), outputs[LABELS.name][index].item()
                # An overflow makes a detection's values NaN, and it then counts as missed.
                if score >= threshold and np.isfinite(boxes[index]).all():
                    objects.append(CocoObject(image_index, label, boxes[index].tolist(), {"score": score}))
        return objects

    def _compute_deviation(self, runtime: Runtime, inputs: Sequence[NDArray[Any]]) -> float:
        """Return 100 minus one AP over all categories. In a mean over categories, rare ones would add most noise."""
        group_indices: dict[tuple[int, int], int] = {}

        def merge_categories(objects: list[CocoObject]) -> list[CocoObject]:
            # Each pair of an image and a category becomes an image, so a match still requires the right label.
            return [
                CocoObject(group_indices.setdefault((image_index, label), len(group_indices)), 0, box, fields)
                for image_index, label, box, fields in objects
            ]

        labels = merge_categories(self._labels)
        predictions = merge_categories(self._detect_objects(runtime, inputs, threshold=0))
        return 100 - (evaluate_objects(len(group_indices), 1, labels, predictions)["AP"] or 0)
