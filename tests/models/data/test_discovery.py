"""The image search that `detect`, `export --images` and label lookup share."""

import subprocess
import sys

import pytest

from deformserve.models.data.discovery import find_images
from deformserve.models.data.images import read_calibration_images
from deformserve.models.errors import DeformserveError
from deformserve.models.spec import InputSpec
from tests.support.images import make_encoded_image


def test_find_images_and_calibration_select_the_same_files(tmp_path):
    image_names = ["a.PNG", "nested/b.jpg"]
    for name in [*image_names, "a.PNG.overlay.jpg", "no_extension", ".hidden.png", ".trash/c.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(make_encoded_image())
    assert find_images([tmp_path]) == [tmp_path / name for name in image_names]
    status_lines = []
    assert len(read_calibration_images(tmp_path, InputSpec(32), status_lines.append, max_pixels=10**6)) == 2
    assert "Skipping 2 overlays or files without an image extension" in status_lines[1]


def test_read_calibration_images_skips_oversized_images_and_broken_links(tmp_path):
    (tmp_path / "large.png").write_bytes(make_encoded_image())
    (tmp_path / "link.png").symlink_to("missing.png")
    status_lines = []
    with pytest.raises(DeformserveError, match="contains no readable image"):
        read_calibration_images(tmp_path, InputSpec(32), status_lines.append, max_pixels=100)
    assert status_lines[1].startswith(f"Skipping {tmp_path / 'large.png'}: ")


def test_data_package_imports_no_torch():
    imports = ", ".join(f"deformserve.models.data.{name}" for name in ("results", "average_precision"))
    subprocess.run([sys.executable, "-c", f"import sys, {imports}; assert 'torch' not in sys.modules"], check=True)
