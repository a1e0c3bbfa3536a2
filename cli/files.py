"""The paths that `detect` reads and writes."""

import os
from collections.abc import Sequence
from pathlib import Path

from deformserve.models.data.discovery import OVERLAY_SUFFIXES
from deformserve.models.data.overwrite import check_no_input_overwritten
from deformserve.service.schemas.params import ImageFormat


def build_overlay_paths(
    image_paths: Sequence[Path], output_directory: Path, image_format: ImageFormat
) -> dict[Path, Path]:
    """Return the overlay path for each of `image_paths`.

    It keeps the image's extension and its path relative to the images' common directory, so no two collide.

    Raises:
        DeformserveError: if an overlay would overwrite one of `image_paths`.
    """
    # Unlike Path.resolve, this keeps the name of a symbolic link.
    absolute_paths = {path: Path(os.path.abspath(path)) for path in image_paths}  # noqa: PTH100
    common_directory = os.path.commonpath([path.parent for path in absolute_paths.values()])
    overlay_paths = {
        path: output_directory / f"{absolute_path.relative_to(common_directory)}{OVERLAY_SUFFIXES[image_format]}"
        for path, absolute_path in absolute_paths.items()
    }
    check_no_input_overwritten(image_paths, overlay_paths.values())
    return overlay_paths
