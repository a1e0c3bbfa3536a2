"""Checkpoints in the format of torch 1.5 and earlier."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.raw_checkpoint import read_raw_checkpoint
from tests.support.mmdetection import PickledCall

BASE_TENSOR = torch.arange(24.0).view(4, 6)
STATE_DICT = {
    "base": BASE_TENSOR,
    "view": BASE_TENSOR.T[1::2, 1:],
    "parameter": torch.nn.Parameter(BASE_TENSOR.half()),
    "bfloat16": BASE_TENSOR.bfloat16(),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 3),
}


def save_legacy_checkpoint(path, **meta):
    torch.save({"state_dict": STATE_DICT, "meta": meta}, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture(scope="module")
def legacy_path(tmp_path_factory):
    return save_legacy_checkpoint(tmp_path_factory.mktemp("legacy") / "model.pth", CLASSES=("猫",), mean=np.ones(2))


def test_read_raw_checkpoint_restores_views_dtypes_and_metadata(legacy_path):
    checkpoint = read_raw_checkpoint(legacy_path)
    torch.testing.assert_close(checkpoint.state_dict, STATE_DICT, rtol=0, atol=0)
    assert checkpoint.meta["CLASSES"] == ("猫",)


def test_read_raw_checkpoint_rejects_a_callable_by_name_without_calling_it(tmp_path):
    with pytest.raises(CheckpointError, match="mkdir"):
        read_raw_checkpoint(
            save_legacy_checkpoint(tmp_path / "model.pth", note=PickledCall(os.mkdir, str(tmp_path / "marker")))
        )
    assert not (tmp_path / "marker").exists()


def test_read_raw_checkpoint_rejects_a_truncated_element_count_of_zero(tmp_path):
    torch.save({"empty": torch.zeros(0)}, path := tmp_path / "model.pth", _use_new_zipfile_serialization=False)
    assert list(read_raw_checkpoint(path).state_dict) == ["empty"]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="not a readable checkpoint"):
        read_raw_checkpoint(path)


@given(st.data())
def test_read_raw_checkpoint_rejects_a_truncated_file(legacy_path, data):
    content = legacy_path.read_bytes()
    (truncated_path := legacy_path.with_name("truncated.pth")).write_bytes(
        content[: -data.draw(st.integers(1, len(content)))]
    )
    with pytest.raises(
        CheckpointError, match="not a readable checkpoint" if truncated_path.stat().st_size else "empty file"
    ):
        read_raw_checkpoint(truncated_path)
