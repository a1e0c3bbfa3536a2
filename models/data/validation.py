"""The validation of an annotation file against its images, which `eval` and `train` share."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from deformserve.models.data.annotations import (
    CocoAnnotation,
    CocoAnnotations,
    CocoCategory,
    CocoImage,
    Id,
    read_annotations,
)
from deformserve.models.data.box_format import BOX_FORMAT, detect_format_mismatch
from deformserve.models.data.image_paths import resolve_image_paths
from deformserve.models.data.images import read_image
from deformserve.models.data.reporting import LOG_REPORTER, Reporter
from deformserve.models.errors import DeformserveError, ImageError
from deformserve.models.spec import InputSpec

_MAX_LISTED_EXCLUSIONS = 10

type Box = tuple[float, float, float, float]


class ValidatedImage(NamedTuple):
    path: Path
    size: tuple[int, int]
    """Width and height, after the EXIF orientation is applied."""


class ValidatedObject(NamedTuple):
    image_index: int
    category_id: Id
    box: Box
    """x, y, width, height. The center is inside the image."""
    area: float
    is_crowd: bool


class ValidatedLabels(NamedTuple):
    images: list[ValidatedImage]
    objects: list[ValidatedObject]
    categories: list[CocoCategory]


def _validate_image(image: CocoImage, path: Path, max_pixels: int) -> ValidatedImage:
    try:
        # Decoding also detects truncated pixel data, which the header does not show.
        _, size = read_image(path, InputSpec(32), max_pixels=max_pixels)
    except ImageError as error:
        raise DeformserveError(f"{path}: {error}") from error
    # Tools write null or 0 for a size that they do not know.
    if (labeled_size := (image.width or size[0], image.height or size[1])) != size:
        raise DeformserveError(
            f"{path} is {size[0]} x {size[1]} after its EXIF orientation, but its labels are for"
            f" {labeled_size[0]:g} x {labeled_size[1]:g}: it may have been resized, or labeled without that orientation"
        )
    return ValidatedImage(path, size)


def _validate_images(
    images: Sequence[CocoImage], directory: Path, max_pixels: int, reporter: Reporter
) -> list[ValidatedImage]:
    paths, validated_images = resolve_image_paths(images, directory), []
    with reporter.track_progress("Checking images", len(paths), 0) as advance_progress:
        executor = ThreadPoolExecutor()
        try:
            for image in executor.map(partial(_validate_image, max_pixels=max_pixels), images, paths):
                validated_images.append(image)
                advance_progress()
        finally:
            executor.shutdown(cancel_futures=True)
    return validated_images


def _describe_annotation(labels: CocoAnnotations, index: int) -> str:
    annotation = labels.annotations[index]
    file_name = next(image.file_name for image in labels.images if image.id == annotation.image_id)
    annotation_id = f"number {index + 1}" if annotation.id is None else repr(annotation.id)
    return f"the box {list(annotation.bbox or ())} of annotation {annotation_id}, in {file_name},"


def _get_rotation(annotation: CocoAnnotation) -> float:
    """Return CVAT's rotation of `bbox` about its center, in radians."""
    # The bbox of a polygon or mask already encloses the rotated shape.
    if isinstance(annotation.attributes, dict) and not annotation.segmentation:
        # An attribute of this name that is not a number is the user's own.
        with suppress(msgspec.ValidationError):
            degrees = msgspec.convert(annotation.attributes.get("rotation", 0), float, strict=False)
            return math.radians(degrees) if math.isfinite(degrees) else 0
    return 0


def _compute_rotated_bounds(box: Box, angle: float) -> Box:
    x, y, width, height = box
    cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    new_width, new_height = width * cosine + height * sine, width * sine + height * cosine
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height


def _read_objects(
    labels: CocoAnnotations, apply_rotation: bool, report_status: Callable[[str], None]
) -> dict[int, ValidatedObject]:
    """Return the objects by annotation index. Report and exclude the annotations whose box has no area."""
    image_indices = {image.id: index for index, image in enumerate(labels.images)}
    objects, excluded_indices = {}, []
    for index, annotation in enumerate(labels.annotations):
        if len(values := annotation.bbox or (0, 0, 0, 0)) != 4:
            raise DeformserveError(f"{_describe_annotation(labels, index)} has {len(values)} values; {BOX_FORMAT}")
        if not all(map(math.isfinite, values)):
            raise DeformserveError(f"{_describe_annotation(labels, index)} is not finite")
        x, y, width, height = values
        if min(width, height) < 0:
            raise DeformserveError(f"{_describe_annotation(labels, index)} has a negative side; {BOX_FORMAT}")
        if width * height == 0:
            # COCO's own files have a few.
            excluded_indices.append(index)
            continue
        box = _compute_rotated_bounds((x, y, width, height), _get_rotation(annotation) if apply_rotation else 0)
        area, is_crowd = annotation.area or width * height, bool(annotation.iscrowd)
        objects[index] = ValidatedObject(
            image_indices[annotation.image_id], annotation.category_id, box, area, is_crowd
        )
    for index in excluded_indices[:_MAX_LISTED_EXCLUSIONS]:
        report_status(f"Excluded: {_describe_annotation(labels, index)} has no area")
    if (unlisted_count := len(excluded_indices) - _MAX_LISTED_EXCLUSIONS) > 0:
        report_status(f"Excluded: {unlisted_count} more boxes that have no area")
    return objects


def _check_boxes(
    labels: CocoAnnotations, objects: dict[int, ValidatedObject], images: Sequence[ValidatedImage]
) -> None:
    if mismatch := detect_format_mismatch(
        np.array([labeled_object.box for labeled_object in objects.values()]),
        np.array([labels.annotations[index].area or math.nan for index in objects]),
        np.array([labeled_object.image_index for labeled_object in objects.values()]),
        np.array([image.size for image in images]),
    ):
        example = _describe_annotation(labels, list(objects)[mismatch.example_index])
        raise DeformserveError(f"boxes such as {example} appear to be {mismatch.description}; {BOX_FORMAT}")
    for index, labeled_object in objects.items():
        x, y, width, height = labeled_object.box
        image_width, image_height = images[labeled_object.image_index].size
        # A box may extend past the image, as that of a truncated object does.
        if not (0 <= x + width / 2 <= image_width and 0 <= y + height / 2 <= image_height):
            raise DeformserveError(
                f"{_describe_annotation(labels, index)} has its center outside the image's"
                f" {image_width} x {image_height} pixels; {BOX_FORMAT}"
            )


def find_instance_category_ids(objects: Sequence[ValidatedObject]) -> set[Id]:
    """Return the ids of the categories that have an object that is not a crowd."""
    return {labeled_object.category_id for labeled_object in objects if not labeled_object.is_crowd}


def _check_crowds(
    objects: Sequence[ValidatedObject], categories: Sequence[CocoCategory], report_status: Callable[[str], None]
) -> None:
    consequence = "a crowd is neither learned nor scored. Set iscrowd to 0 for single objects"
    if not (instance_ids := find_instance_category_ids(objects)):
        raise DeformserveError(f"every object is a crowd (iscrowd is 1), and {consequence}")
    crowd_only_ids = {labeled_object.category_id for labeled_object in objects} - instance_ids
    if names := [category.name for category in categories if category.id in crowd_only_ids]:
        report_status(f"Every object of {', '.join(names)} is a crowd (iscrowd is 1), and {consequence}")


def load_validated_labels(
    path: Path,
    image_directory: Path,
    *,
    max_pixels: int = sys.maxsize,
    normalize: bool = True,
    reporter: Reporter = LOG_REPORTER,
) -> ValidatedLabels:
    """Read the annotation file `path`, decode each of its images, and reject labels that would give a wrong result.

    Args:
        max_pixels: the pixel limit for each image.
        normalize: merge categories as `read_annotations` does, and replace each rotated box with its bounds.
    """
    labels = read_annotations(path, merge_categories=normalize)
    try:
        if not (objects := _read_objects(labels, normalize, reporter.report_status)):
            raise DeformserveError("it has no annotation with a box")
        _check_crowds(list(objects.values()), labels.categories, reporter.report_status)
        images = _validate_images(labels.images, image_directory, max_pixels, reporter)
        _check_boxes(labels, objects, images)
    except DeformserveError as error:
        raise DeformserveError(f"{path}: {error}") from error
    return ValidatedLabels(images, list(objects.values()), labels.categories)
