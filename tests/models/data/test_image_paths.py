"""The matching of `file_name` values with image files."""

import pytest

from deformserve.models.data.annotations import CocoImage
from deformserve.models.data.image_paths import resolve_image_ids, resolve_image_paths
from deformserve.models.errors import DeformserveError


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def create_images(*file_names):
    return [CocoImage(index, file_name) for index, file_name in enumerate(file_names)]


@pytest.mark.parametrize(
    "file_name",
    [
        "é b.jpg",
        "images\\e\u0301 b.jpg",
        "images\\1/é b.jpg",
        "..\\..\\label-studio\\media\\upload\\4\\é b.jpg",
        "C:\\Users\\me\\é b.jpg",
        "/data/upload/4/cb0618f6-é b.jpg",
        "images/cb0618f6-é b.jpg",
        "/data/local-files/?d=%C3%A9%20b.jpg",
        "/data/local-files/?d=set%5C%C3%A9%20b.jpg",
        f"https://bucket.example/set/%C3%A9%20b.jpg?signature={'0' * 300}",
    ],
    ids=range(10),
)
def test_path_resolution_matches_a_storage_path_to_the_only_file_of_that_name(tmp_path, file_name):
    path, _ = create_files(tmp_path, "export/images/é b.jpg", "export/images/other.jpg")
    assert resolve_image_paths(create_images(file_name), tmp_path) == [path]
    assert resolve_image_ids(create_images("other.jpg", file_name), [path]) == {path: 1}


def test_path_resolution_distinguishes_storage_paths_by_directory(tmp_path):
    paths, images = create_files(tmp_path, "a/1.jpg", "b/1.jpg"), create_images("/mnt/a/1.jpg", "/mnt/b/1.jpg")
    assert resolve_image_paths(images, tmp_path) == paths
    assert resolve_image_ids(images, paths[1:]) == {paths[1]: 1}


@pytest.mark.parametrize(
    ("file_names", "message"),
    [
        (["/mnt/1.jpg"], "matches 2 files"),
        (["train/2.jpg"], r"no such file\. If it is .*a/2\.jpg, correct"),
        (["/mnt/x/2.jpg", "/mnt/y/2.jpg"], "both match"),
        (["0.jpg", "2.jpg"], r"no such file\. If it is .*a/2\.jpg, correct"),
    ],
)
def test_path_resolution_rejects_a_file_that_may_be_another_image(tmp_path, file_names, message):
    create_files(tmp_path, "0.jpg", "a/1.jpg", "b/1.jpg", "a/2.jpg")
    with pytest.raises(DeformserveError, match=message):
        resolve_image_paths(create_images(*file_names), tmp_path)


@pytest.mark.parametrize(
    ("file_names", "message"),
    [(["1.jpg"], "both match file_name"), (["/x/1.jpg", "/y/1.jpg"], "matches both"), (["c/1.jpg"], "has no id")],
)
def test_id_resolution_rejects_an_ambiguous_or_missing_match(tmp_path, file_names, message):
    with pytest.raises(DeformserveError, match=message):
        resolve_image_ids(create_images(*file_names), create_files(tmp_path, "a/1.jpg", "b/1.jpg"))
