"""The benchmarks run on any directory of images."""

import pytest

from benchmarks.images import IMAGE_COUNT, find_vga_image, read_validation_images
from tests.support.images import decode_image, encode_image, make_image

read_uncached_images = read_validation_images.__wrapped__


def test_read_validation_images_converts_and_repeats_user_images(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_IMAGES", str(tmp_path))
    (tmp_path / "a.jpg").write_bytes(jpeg := encode_image(make_image(size=(90, 60)), "JPEG"))
    (tmp_path / "b.png").write_bytes(encode_image(make_image(size=(50, 70)).convert("RGBA"), "PNG"))
    (tmp_path / "c.jpg").write_bytes(jpeg[:400])
    images = read_uncached_images()
    assert len(images) == IMAGE_COUNT
    assert images[0] == images[2] == jpeg
    assert (decode_image(images[1]).format, decode_image(images[1]).size) == ("JPEG", (50, 70))
    assert decode_image(find_vga_image(images)).size == (640, 480)


def test_read_validation_images_names_the_option_if_the_directory_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHMARK_IMAGES", str(tmp_path / "missing"))
    with pytest.raises(SystemExit, match="IMAGES=DIRECTORY"):
        read_uncached_images()
