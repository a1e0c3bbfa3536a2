import pytest

from tests.support.mmdetection import FasterRcnn, build_config, save_checkpoint


@pytest.fixture(scope="module")
def oracle():
    """The model of `build_config()`."""
    return FasterRcnn(build_config())


@pytest.fixture(scope="module")
def oracle_path(oracle, tmp_path_factory):
    """A checkpoint of `oracle`, with its config embedded."""
    return save_checkpoint(oracle, tmp_path_factory.mktemp("oracle") / "model.pth", build_config())
