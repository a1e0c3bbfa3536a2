"""Reads labels in COCO's format, as annotation tools export them."""

import json
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from deformserve.models.errors import DeformserveError

Id = int | str


class CocoImage(Struct):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class CocoAnnotation(Struct):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    """x, y, width, height. Tools write null or [] for an annotation that has no box."""
    area: float | None = None
    iscrowd: int | bool | None = None
    id: Id | None = None
    segmentation: Any = None
    attributes: Any = None


class CocoCategory(Struct):
    id: Id
    name: str
    supercategory: Any = None


class CocoAnnotations(Struct):
    images: list[CocoImage]
    categories: list[CocoCategory]
    # The files of COCO's test sets do not have this key.
    annotations: list[CocoAnnotation] = msgspec.field(default_factory=list)


def _resolve_ids(path: Path, annotations: list[CocoAnnotation], entry_type: str, listed_ids: list[Id]) -> None:
    """Set each annotation's `<entry_type>_id` to the listed id that it refers to."""
    if duplicate_ids := [listed_id for listed_id, count in Counter(listed_ids).items() if count > 1]:
        raise DeformserveError(f"{path} lists {entry_type} id {duplicate_ids[0]!r} more than once")
    # Some converters write an id as a number in one list and as a string in another.
    id_lookup: dict[Id, Id] = {str(listed_id): listed_id for listed_id in listed_ids}
    id_lookup |= {listed_id: listed_id for listed_id in listed_ids}
    for annotation in annotations:
        entry_id = getattr(annotation, f"{entry_type}_id")
        if (listed_id := id_lookup.get(entry_id, id_lookup.get(str(entry_id)))) is None:
            raise DeformserveError(f"{path} has an annotation for {entry_type} {entry_id!r}, which it does not list")
        setattr(annotation, f"{entry_type}_id", listed_id)


def _merge_categories(labels: CocoAnnotations) -> None:
    """Remove Roboflow's unused parent category, and merge the categories that have the same name."""
    used_ids = {annotation.category_id for annotation in labels.annotations}

    def is_unused_parent(category: CocoCategory) -> bool:
        return (
            category.supercategory == "none"
            and category.id not in used_ids
            and any(other is not category and other.supercategory == category.name for other in labels.categories)
        )

    categories = [category for category in labels.categories if not is_unused_parent(category)]
    for category in categories:
        category.name = unicodedata.normalize("NFC", category.name.strip())
    # Of several ids for one name, keep one that the annotations use, since `detect --coco` writes it.
    categories_by_name = {category.name: category for category in categories}
    categories_by_name |= {category.name: category for category in categories if category.id in used_ids}
    merged_ids = {category.id: categories_by_name[category.name].id for category in categories}
    labels.categories = list(categories_by_name.values())
    for annotation in labels.annotations:
        annotation.category_id = merged_ids[annotation.category_id]


def read_annotations(path: Path, *, merge_categories: bool = True) -> CocoAnnotations:
    """Parse the annotation file `path`, and check its ids. `load_validated_labels` also checks its images and boxes.

    Args:
        merge_categories: merge the categories that have the same name, and remove an unused parent category.
    """
    try:
        labels = msgspec.convert(json.loads(path.read_bytes()), CocoAnnotations, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise DeformserveError(f"{path} is not an annotation file in COCO's format: {error}") from error
    _resolve_ids(path, labels.annotations, "image", [image.id for image in labels.images])
    _resolve_ids(path, labels.annotations, "category", [category.id for category in labels.categories])
    if merge_categories:
        _merge_categories(labels)
    return labels


def normalize_category_name(name: str) -> str:
    """Return `name` in a form for comparison, so that "Traffic_light" equals "traffic light"."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split())
