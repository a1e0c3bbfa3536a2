"""File writes that leave either the previous content or all of the new content."""

import itertools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes | memoryview, *, overwrite: bool = True) -> None:
    """Write `data` to `path`. An overwritten file keeps its mode and the symbolic links to it.

    Raises:
        FileExistsError: if `path` exists and `overwrite` is false.
    """
    if overwrite:
        path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as staging_directory:
        with (staged_path := Path(staging_directory, "staged")).open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            with suppress(FileNotFoundError):
                shutil.copymode(path, staged_path)
        else:
            # O_EXCL reserves the name on every file system, including those that have no hard links.
            path.touch(exist_ok=False)
        staged_path.replace(path)


def write_to_unused_path(path: Path, data: bytes | memoryview) -> Path:
    """Write `data` to the first of `name.ext`, `name.1.ext`, `name.2.ext`... that does not exist, and return it."""
    candidate, suffix_numbers = path, itertools.count(1)
    while True:
        try:
            write_atomically(candidate, data, overwrite=False)
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}.{next(suffix_numbers)}")
        else:
            return candidate
