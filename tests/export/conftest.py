import shutil

import pytest

from tests.support.tiny import build_tiny_detector


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    """A copy of the tiny bundle that a test can modify."""
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="module")
def tiny_detector():
    """The eager model that `bundle` was exported from."""
    return build_tiny_detector()
