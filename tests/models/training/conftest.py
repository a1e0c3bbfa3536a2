import pytest

from tests.support.shapes import write_shapes


@pytest.fixture(scope="module")
def annotations_path(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), 4, seed=0)
