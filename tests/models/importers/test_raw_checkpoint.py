"""The restricted unpickler, and the errors for files that are not MMDetection checkpoints."""

import os
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.load import load_detector
from tests.support.mmdetection import PickledCall, build_config, save_checkpoint

ARRAYS = {"conv1.weight": np.ones(3)}


def test_import_does_not_execute_code_in_a_checkpoint(tmp_path, oracle):
    marker_path, config = tmp_path / "marker", build_config()
    path = save_checkpoint(oracle, tmp_path / "mkdir.pth", config, note=PickledCall(os.mkdir, str(marker_path)))
    with pytest.raises(CheckpointError, match="mkdir"):
        load_detector(path)
    # The real getattr would raise AttributeError for these arguments.
    meta = {"note": PickledCall(getattr, 1, "none"), "mean": np.ones(2)}
    load_detector(save_checkpoint(oracle, tmp_path / "getattr.pth", config, **meta))
    assert not marker_path.exists()


def test_import_names_the_file_and_the_cause_for_an_invalid_checkpoint(tmp_path, oracle_path):
    (tmp_path / "short.pth").write_bytes(oracle_path.read_bytes()[:5000])
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    (tmp_path / "pickle.pth").write_bytes(pickle.dumps([1]))
    torch.save({"rpn_head.x": torch.zeros(1), "bbox_head.fc_cls.weight": torch.zeros(1)}, tmp_path / "v1.pth")
    torch.save({"model": {}}, tmp_path / "other.pth")
    expected_causes = {
        "short": "truncated",
        "page": "an HTML or XML page",
        "pickle": "a plain pickle",
        "v1": "1.x",
        "other": "'model'",
    }
    for name, cause in expected_causes.items():
        with pytest.raises(CheckpointError, match=f"{name}.pth.*{cause}"):
            load_detector(tmp_path / f"{name}.pth")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.onnx", onnx.helper.make_model(onnx.GraphProto(name="g")).SerializeToString(), "an ONNX model"),
        ("model.pkl", pickle.dumps({"model": ARRAYS, "__author__": "Detectron2 Model Zoo"}, 2), "Detectron2"),
        ("model.pdparams", pickle.dumps(ARRAYS | {"StructuredToParameterName@@": {}}, 4), "PaddlePaddle"),
        ("model.params", (0x112).to_bytes(8, "little") + bytes(16), "MXNet"),
        ("model.pth", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.pth", b"", "an empty file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_import_identifies_another_file_type_under_any_name(tmp_path, name, content, expected):
    for path in (tmp_path / name, tmp_path / "download"):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"it is .*{expected}.*; expected a checkpoint"):
            load_detector(path)


def test_import_identifies_an_archive_that_it_cannot_load(tmp_path, bundle):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pth", pickle_protocol=4)
    shutil.make_archive(tmp_path / "download", "zip", tmp_path, "model.pth")
    for path, expected in {
        tmp_path / "model.pth": "saved with pickle protocol 4",
        tmp_path / "download.zip": "a zip archive",
        bundle / "model.pt": "a TorchScript model",
        bundle / "model.pt2": "a torch.export archive",
    }.items():
        with pytest.raises(CheckpointError, match=expected):
            load_detector(path)
