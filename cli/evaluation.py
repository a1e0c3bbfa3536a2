"""Measures a detector's AP on labeled images."""

from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from deformserve.cli.progress import CONSOLE_REPORTER, print_status, show_progress
from deformserve.client import Detection, Detector
from deformserve.models.data.annotations import normalize_category_name
from deformserve.models.data.average_precision import compute_average_precision
from deformserve.models.data.validation import find_instance_category_ids, load_validated_labels
from deformserve.models.errors import DeformserveError


def _collect_detections(image_paths: list[Path], detector: Detector) -> list[list[Detection]]:
    def raise_error(path: Path, error: Exception) -> NoReturn:
        raise DeformserveError(f"{path}: {error}") from error

    detections = []
    with show_progress("Detecting", len(image_paths)) as advance_progress:
        for _, result in detector.detect_many(image_paths, raise_error, threshold=0):
            detections.append(result.detections)
            advance_progress()
    return detections


def evaluate_detector(
    annotations_path: Path, image_directory: Path, open_detector: Callable[[], Detector]
) -> dict[str, object]:
    """Return the image count, COCO's box AP metrics in percent, and the categories that the model has no label for.

    Args:
        open_detector: called after the labels are validated, because starting a detector is slow.
    """
    # The detector applies its own pixel limit, which may be above the default.
    labels = load_validated_labels(annotations_path, image_directory, reporter=CONSOLE_REPORTER)
    with open_detector() as detector:
        model_labels = set(map(normalize_category_name, detector.model().labels))
        matched_categories = [
            category for category in labels.categories if normalize_category_name(category.name) in model_labels
        ]
        unmatched_names = [category.name for category in labels.categories if category not in matched_categories]
        instance_ids = find_instance_category_ids(labels.objects)
        if instance_ids.isdisjoint(category.id for category in matched_categories):
            names = [category.name for category in labels.categories if category.id in instance_ids]
            raise DeformserveError(
                f"none of the categories that have objects in {annotations_path} is one of the model's labels: {names}"
            )
        if unmatched_names:
            print_status(f"Excluded, because the model has no such label: {', '.join(unmatched_names)}")
        detections = _collect_detections([image.path for image in labels.images], detector)
    metrics = compute_average_precision(labels, matched_categories, detections)
    return {"images": len(labels.images), **metrics, "unmatched_categories": unmatched_names}
