"""Effective dilation by the size of the object at each output unit: `python -m benchmarks.dilation`."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import typer

from benchmarks.report import print_table
from deformserve.client.local import LocalDetector
from deformserve.models.data.annotations import read_annotations
from tests.support.images import SHARED_DIRECTORY

SIZE_CLASSES = ("small", "medium", "large", "background")
# COCO's thresholds between small, medium and large objects, in square pixels.
_AREA_THRESHOLDS = (32**2, 96**2)
_BOOTSTRAP_SAMPLE_COUNT = 2000


def classify_units(dilation_map, annotations):
    """Return indices into `SIZE_CLASSES`, [rows, columns]: that of the smallest object whose box contains each unit."""
    rows, columns = np.indices(np.shape(dilation_map.values))
    x = dilation_map.origin[0] + columns * dilation_map.step[0]
    y = dilation_map.origin[1] + rows * dilation_map.step[1]
    size_classes = np.full(x.shape, SIZE_CLASSES.index("background"))
    for annotation in annotations:
        left, top, width, height = annotation.bbox
        inside_mask = (left <= x) & (x < left + width) & (top <= y) & (y < top + height)
        size_class = np.digitize(annotation.area or width * height, _AREA_THRESHOLDS)
        size_classes[inside_mask] = np.minimum(size_classes[inside_mask], size_class)
    return size_classes


def compute_moments(dilation_map, annotations):
    """Return the count, sum and sum of squares of the dilations in each size class, as [3, classes]."""
    size_classes, dilations = classify_units(dilation_map, annotations).ravel(), np.ravel(dilation_map.values)
    return [np.bincount(size_classes, dilations**power, len(SIZE_CLASSES)) for power in range(3)]


def format_statistics(moments):
    """Return table cells from `moments` [images, 3, classes]: each class's mean, and an interval for large - small."""
    counts, sums, squared_sums = np.moveaxis(moments, 1, 0)
    means = sums.sum(0) / counts.sum(0)
    deviations = np.sqrt(squared_sums.sum(0) / counts.sum(0) - means**2)
    # The units of one image are correlated, so the bootstrap resamples whole images.
    image_count = len(moments)
    probabilities = np.full(image_count, 1 / image_count)
    weights = np.random.default_rng(0).multinomial(image_count, probabilities, _BOOTSTRAP_SAMPLE_COUNT)
    small_means, _, large_means, _ = (weights @ sums / (weights @ counts)).T
    lower_bound, upper_bound = np.quantile(large_means - small_means, [0.025, 0.975])
    cells = [f"{mean:.2f} ± {deviation:.2f}" for mean, deviation in zip(means, deviations, strict=True)]
    return [*cells, f"{lower_bound:+.2f} to {upper_bound:+.2f}"]


def main(
    bundle: Path | None = None,
    annotations: Path = SHARED_DIRECTORY / "coco" / "val.json",
    images: Path = SHARED_DIRECTORY / "coco" / "val",
    precision: str = "fp32",
):
    dataset, annotations_by_image = read_annotations(annotations), defaultdict(list)
    for annotation in dataset.annotations:
        annotations_by_image[annotation.image_id].append(annotation)
    paths, rows = [images / image.file_name for image in dataset.images], []
    with LocalDetector(bundle, precision=precision) as detector:
        for layer in detector.model().layers[-3:]:
            results = detector.detect_many(paths, dilation=True, layer=layer.name)
            moments = [
                compute_moments(result.dilation, annotations_by_image[image.id])
                for image, (_, result) in zip(dataset.images, results, strict=True)
            ]
            rows.append([f"`{layer.name}`", layer.stride, *format_statistics(np.array(moments))])
    header = ["layer", "stride", *SIZE_CLASSES, "large - small, 95% interval"]
    print_table(f"Effective dilation on {len(paths)} images", header, rows)


if __name__ == "__main__":
    typer.run(main)
