"""Finds the image files in a directory, for `detect`, `export --images` and the lookup of labeled images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deformserve.models.errors import DeformserveError

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".gif", ".bmp",
    ".tif", ".tiff",
)  # fmt: skip
OVERLAY_SUFFIXES = {"jpeg": ".overlay.jpg", "png": ".overlay.png"}
"""What `detect --overlays` appends to an image's file name, by image format."""


class DirectoryListing(NamedTuple):
    image_paths: list[Path]
    """Includes each unreadable directory, so that reading it fails and is reported like an unreadable file."""
    skipped_paths: list[Path]
    """Overlays, and files that have no image extension."""


def _is_image_name(file_name: str) -> bool:
    # Overlays are excluded so that a second run of `detect` does not read the output of the first.
    return file_name.lower().endswith(IMAGE_SUFFIXES) and not file_name.endswith(tuple(OVERLAY_SUFFIXES.values()))


def scan_directory(directory: Path) -> DirectoryListing:
    """List the files under `directory` at any depth, sorted, without hidden files or hidden directories.

    Raises:
        DeformserveError: if there is no image.
    """
    image_paths: list[Path] = []
    skipped_paths: list[Path] = []
    for parent, directory_names, file_names in os.walk(
        directory, onerror=lambda error: image_paths.append(Path(error.filename))
    ):
        # A hidden directory may hold deleted files or thumbnails.
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        for name in file_names:
            if not name.startswith("."):
                (image_paths if _is_image_name(name) else skipped_paths).append(Path(parent, name))
    if not image_paths:
        raise DeformserveError(f"{directory} contains no images ({', '.join(IMAGE_SUFFIXES)})")
    return DirectoryListing(sorted(image_paths), sorted(skipped_paths))


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by its images. Any other path is kept, whatever its extension."""
    image_paths = []
    for path in paths:
        # Unlike Path.is_dir on Python 3.12, this never raises.
        image_paths += scan_directory(path).image_paths if os.path.isdir(path) else [path]  # noqa: PTH112
    return image_paths
