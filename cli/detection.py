"""Runs a detector on image files, and prints and saves each result as it arrives."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from deformserve.cli.progress import print_status, show_progress
from deformserve.client import Choices, Detector
from deformserve.client.detector import format_path

if TYPE_CHECKING:
    from deformserve.models.data.results import CocoResults


def print_detections(
    detector: Detector,
    image_paths: Sequence[Path],
    params: Choices,
    overlay_paths: Mapping[Path, Path],
    coco_results: "CocoResults | None",
) -> int:
    """Print one line of JSON for each of `image_paths`, in order. Report a failed image, and continue.

    Args:
        overlay_paths: where to write the overlay of each image, if `params` requests overlays.
        coco_results: collects the detections, and is written at the end.

    Returns:
        The number of images that failed.
    """
    failed_paths = []

    def report_failure(path: Path, error: Exception) -> None:
        failed_paths.append(path)
        print_status(f"deformserve: {format_path(path)}: {getattr(error, 'strerror', error)}")
        advance_progress()

    with show_progress("Detecting", len(image_paths)) as advance_progress:
        for image_path, result in detector.detect_many(image_paths, report_failure, **params):
            if result.overlay is not None:
                overlay_path = overlay_paths[image_path]
                try:
                    overlay_path.parent.mkdir(parents=True, exist_ok=True)
                    overlay_path.write_bytes(result.overlay)
                except OSError as error:
                    report_failure(overlay_path, error)
                    continue
                result.overlay = None
            if coco_results is not None:
                coco_results.add_detections(image_path, result.detections, default_image_id=format_path(image_path))
            print(msgspec.json.encode(result).decode(), flush=True)
            advance_progress()
    if coco_results is not None:
        coco_results.write_file(print_status)
    if failed_paths:
        print_status(f"deformserve: {len(failed_paths)} of {len(image_paths)} files failed")
    return len(failed_paths)
