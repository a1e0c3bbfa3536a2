"""Scores detections against labels with COCO's box AP."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from faster_coco_eval import COCO, COCOeval_faster

from deformserve.models.data.annotations import CocoCategory, normalize_category_name
from deformserve.models.data.detections import Detection
from deformserve.models.data.validation import ValidatedLabels

_METRIC_NAMES = ("AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


class CocoObject(NamedTuple):
    """A labeled object or a detection."""

    image_index: int
    category_index: int
    box: Sequence[float]
    """x, y, width and height in pixels."""
    fields: dict[str, float]
    """A detection's `score`, or any of a label's `area` and `iscrowd`."""


def evaluate_objects(
    image_count: int, category_count: int, ground_truth: Iterable[CocoObject], predictions: Iterable[CocoObject]
) -> dict[str, float | None]:
    """Return COCO's box AP metrics, in percent. A metric is None if it covers no object of `ground_truth`."""

    def build_dataset(objects: Iterable[CocoObject]) -> COCO:
        # Ids start at 1, because the evaluator treats an id of 0 as "unmatched".
        annotations = [
            {"id": number, "image_id": image_index + 1, "category_id": category_index + 1, "bbox": list(box)}
            | {"area": box[2] * box[3], "iscrowd": 0}
            | fields
            for number, (image_index, category_index, box, fields) in enumerate(objects, 1)
        ]
        return COCO({
            "images": [{"id": index + 1} for index in range(image_count)],
            "categories": [{"id": index + 1} for index in range(category_count)],
            "annotations": annotations,
        })  # fmt: skip

    datasets = build_dataset(ground_truth), build_dataset(predictions)
    evaluator = COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    evaluator.run()
    metrics = zip(_METRIC_NAMES, evaluator.stats, strict=False)
    return {name: round(100 * float(value), 2) if value >= 0 else None for name, value in metrics}


def compute_average_precision(
    labels: ValidatedLabels, categories: Sequence[CocoCategory], detections: Sequence[Sequence[Detection]]
) -> dict[str, float | None]:
    """Return the metrics of `evaluate_objects` over `categories`, which `detections` match by name.

    Args:
        detections: those of each of `labels.images`, in order.
    """
    indices_by_name = {normalize_category_name(category.name): index for index, category in enumerate(categories)}
    indices_by_id = {category.id: indices_by_name[normalize_category_name(category.name)] for category in categories}
    ground_truth = (
        CocoObject(image_index, indices_by_id[category_id], box, {"iscrowd": int(is_crowd), "area": area})
        for image_index, category_id, box, area, is_crowd in labels.objects
        if category_id in indices_by_id
    )
    predictions = (
        CocoObject(image_index, indices_by_name[name], (x1, y1, x2 - x1, y2 - y1), {"score": detection.score})
        for image_index, image_detections in enumerate(detections)
        for detection in image_detections
        if (name := normalize_category_name(detection.label)) in indices_by_name
        for x1, y1, x2, y2 in [detection.box]
    )
    return evaluate_objects(len(labels.images), len(categories), ground_truth, predictions)
