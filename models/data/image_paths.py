"""Matches the `file_name` values of an annotation file with image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from deformserve.models.data.annotations import CocoImage, Id
from deformserve.models.data.discovery import find_images
from deformserve.models.errors import DeformserveError

type PathParts = tuple[str, ...]

# Label Studio adds this to the name of each file that it stores.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
# An absolute path, a drive or URL, a path outside the export, or one of Label Studio's storage directories.
_STORAGE_PATH = re.compile(r"^(/|[A-Za-z][A-Za-z0-9]*:/|\.\./|data/local-files/|(.*/)?(images|upload)/\d+/[^/]+$)")


def _to_posix(file_name: str) -> str:
    # Annotation tools on Windows write its separators.
    return file_name.replace("\\", "/")


def _split_path(text: str) -> PathParts:
    # macOS may store an accented letter in decomposed form.
    return PurePosixPath(unicodedata.normalize("NFC", text)).parts


def _list_suffixes(parts: PathParts) -> list[PathParts]:
    return [parts[start:] for start in range(len(parts))]


def _list_lookup_keys(file_name: str) -> list[PathParts]:
    """Return the path suffixes that the image `file_name` may have, most specific first.

    A relative path must match in full, so that `train/1.jpg` never matches `val/1.jpg`. The directories of a storage
    path are those of another machine, so any suffix of it may match.
    """
    text = _to_posix(file_name)
    if not (parts := _split_path(text)) or not (_STORAGE_PATH.match(text) or _UPLOAD_PREFIX.match(parts[-1])):
        return [parts]
    # Label Studio serves a local file as /data/local-files/?d=PATH. Any other query is a URL's signature.
    url_parts = _split_path(_to_posix(unquote(text.replace("?d=", "/").partition("?")[0]))) or parts
    original_parts = (*url_parts[:-1], _UPLOAD_PREFIX.sub("", url_parts[-1]))
    return [*_list_suffixes(parts), *_list_suffixes(url_parts), *_list_suffixes(original_parts)]


class _SuffixIndex:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[PathParts, list[Path]] = defaultdict(list)
        for path in dict.fromkeys(paths):
            # A file name on disk is UTF-8 even where the locale is not.
            text = os.fsencode(path.absolute()).decode(errors="surrogateescape")
            for suffix in _list_suffixes(_split_path(text)):
                self._paths[suffix].append(path)

    def find_paths(self, keys: Iterable[PathParts]) -> tuple[PathParts, list[Path]]:
        """Return the first of `keys` that is a suffix of any path, and those paths."""
        return next(((key, self._paths[key]) for key in keys if key in self._paths), ((), []))


def _search_image(file_name: str, directory: Path, index: _SuffixIndex) -> Path:
    _, paths = index.find_paths(keys := _list_lookup_keys(file_name))
    if len(paths) > 1:
        raise DeformserveError(
            f"file_name {file_name!r} matches {len(paths)} files, such as {paths[0]} and {paths[1]}:"
            " set --images to the directory that contains the labeled one"
        )
    if not paths:
        _, same_name_paths = index.find_paths([keys[0][-1:]])
        hint = f". If it is {same_name_paths[0]}, correct its file_name" if same_name_paths else ""
        raise DeformserveError(f"{directory / _to_posix(file_name)} is labeled, but there is no such file{hint}")
    return paths[0]


def resolve_image_paths(images: Sequence[CocoImage], directory: Path) -> list[Path]:
    """Return the file of each image: `directory / file_name`, or else the only match under `directory`."""
    paths = {image.file_name: directory / _to_posix(image.file_name) for image in images}
    # Unlike Path.is_file on Python 3.12, this returns False for a URL that is too long to be a file name.
    file_names = {path: name for name, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113
    if missing_names := [name for name, path in paths.items() if path not in file_names]:
        index, populated_directories = _SuffixIndex(find_images([directory])), {path.parent for path in file_names}
        for name in missing_names:
            path = _search_image(name, directory, index)
            # Where other images are at their labeled paths, a file of this name elsewhere is a different image.
            if paths[name].parent in populated_directories and path.parent != paths[name].parent:
                raise DeformserveError(
                    f"{paths[name]} is labeled, but there is no such file. If it is {path}, correct its file_name"
                )
            if (other_name := file_names.setdefault(path, name)) != name:
                raise DeformserveError(f"file_name {name!r} and file_name {other_name!r} both match {path}")
            paths[name] = path
    return [paths[image.file_name] for image in images]


def resolve_image_ids(images: Sequence[CocoImage], paths: Sequence[Path]) -> dict[Path, Id]:
    """Return, for each of `paths`, the id of the image whose `file_name` matches the longest suffix of it."""
    index = _SuffixIndex(paths)
    matches: dict[Path, dict[tuple[bool, int], list[CocoImage]]] = {path: defaultdict(list) for path in paths}
    for image in images:
        key, matching_paths = index.find_paths(keys := _list_lookup_keys(image.file_name))
        for path in matching_paths:
            matches[path][key == keys[0], len(key)].append(image)
    ids: dict[Path, Id] = {}
    paths_by_id: dict[Id, Path] = {}
    for path, images_by_rank in matches.items():
        if not images_by_rank:
            raise DeformserveError(f"{path} is not among the images of the annotations, so it has no id")
        image, *other_images = images_by_rank[max(images_by_rank)]
        if other_images:
            raise DeformserveError(f"{path} matches both image {image.id!r} and image {other_images[0].id!r}")
        if (other_path := paths_by_id.setdefault(image.id, path)).resolve() != path.resolve():
            raise DeformserveError(f"{other_path} and {path} both match file_name {image.file_name!r}")
        ids[path] = image.id
    return ids
