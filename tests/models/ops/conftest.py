import pytest
import torch


@pytest.fixture(autouse=True)
def seed_and_disable_tf32():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
