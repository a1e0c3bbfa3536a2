"""Prevents a command from overwriting its own input files."""

from collections.abc import Iterable
from pathlib import Path

from deformserve.models.errors import DeformserveError


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def check_no_input_overwritten(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    """Raise `DeformserveError` if one of `output_paths` has the same device and inode as one of `input_paths`."""
    input_ids = set(map(_get_file_id, input_paths)) - {None}
    for path in output_paths:
        if _get_file_id(path) in input_ids:
            raise DeformserveError(f"{path} is one of the inputs, so it will not be overwritten: choose another path")
