"""Writes detections in the COCO results format."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from deformserve.models.atomic_write import write_atomically, write_to_unused_path
from deformserve.models.data.annotations import Id, normalize_category_name, read_annotations
from deformserve.models.data.detections import Detection
from deformserve.models.data.image_paths import resolve_image_ids
from deformserve.models.data.overwrite import check_no_input_overwritten
from deformserve.models.errors import DeformserveError


class _Entry(msgspec.Struct):
    image_id: Id
    category_id: Id
    bbox: list[float]
    score: float


def _parse_image_ids(image_paths: Sequence[Path]) -> dict[Path, Id]:
    """Return the number that each file is named with, as in COCO, or nothing unless all are distinct numbers."""
    image_ids: dict[Path, Id] = {path: int(path.stem) for path in image_paths if path.stem.isdecimal()}
    return image_ids if len(set(image_ids.values())) == len(set(image_paths)) else {}


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is absent or empty, or has exactly the bytes that `write_file` writes for its entries.

    Other tools' results have the same keys, but differ in further keys, key order, whitespace or rounding.
    """
    try:
        content = path.read_bytes().strip() or b"[]"
        entries = msgspec.json.decode(content, type=list[_Entry])
    except FileNotFoundError:
        return True
    except (OSError, ValueError, msgspec.DecodeError):
        return False
    is_rounded = all(round(value, 4) == value for entry in entries for value in (*entry.bbox, entry.score))
    return is_rounded and msgspec.json.encode(entries) == content


class CocoResults:
    """Collects the detections of a run, and writes them to one file."""

    def __init__(self, path: Path, image_paths: Sequence[Path], annotations_path: Path | None) -> None:
        """Validate the output `path` and resolve the ids, so that these errors occur before the run.

        Args:
            annotations_path: an annotation file, whose image and category ids the results then use.
        """
        check_no_input_overwritten(image_paths, [path])
        if path.suffix.lower() != ".json":
            raise DeformserveError(f"--coco must be a .json file, but is {path}")
        if not _is_replaceable(path):
            raise DeformserveError(
                f"{path} exists and was not written by `detect --coco`, so it is not overwritten: choose another path"
            )
        self._path = path
        self._entries_by_image: dict[Path, list[_Entry]] = {}
        self._unmatched_labels: set[str] = set()
        self._category_ids: dict[str, Id] | None = None
        if annotations_path is None:
            self._image_ids = _parse_image_ids(image_paths)
        else:
            labels = read_annotations(annotations_path)
            self._image_ids = resolve_image_ids(labels.images, image_paths)
            self._category_ids = {normalize_category_name(category.name): category.id for category in labels.categories}
        path.parent.mkdir(parents=True, exist_ok=True)

    def _find_category_id(self, detection: Detection) -> Id | None:
        if self._category_ids is None:
            return detection.label_id
        return self._category_ids.get(normalize_category_name(detection.label))

    def add_detections(self, image_path: Path, detections: Iterable[Detection], default_image_id: str) -> None:
        """Record the `detections` of `image_path`.

        Args:
            default_image_id: used if neither an annotation file nor the file names provide ids.
        """
        image_id = self._image_ids.get(image_path, default_image_id)
        entries = self._entries_by_image[image_path] = []
        for detection in detections:
            if (category_id := self._find_category_id(detection)) is None:
                self._unmatched_labels.add(detection.label)
            else:
                x1, y1, x2, y2 = detection.box
                bbox = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
                entries.append(_Entry(image_id, category_id, bbox, detection.score))

    def write_file(self, report_status: Callable[[str], None]) -> None:
        """Write the results, unless no image was added.

        Raises:
            DeformserveError: if another program has written the file. The results are then written to a new path.
        """
        if not self._entries_by_image:
            report_status(f"{self._path} was not written, because every image failed")
            return
        if self._unmatched_labels:
            names = ", ".join(sorted(self._unmatched_labels))
            report_status(f"Excluded, because the annotations have no such category: {names}")
        content = msgspec.json.encode([entry for entries in self._entries_by_image.values() for entry in entries])
        if not _is_replaceable(self._path):
            raise DeformserveError(
                f"another program wrote {self._path} during the run, so it was not overwritten."
                f" The results are in {write_to_unused_path(self._path, content)}"
            )
        write_atomically(self._path, content)
