"""Exports a user's own module, by running the example in docs/models.md unchanged."""

import re
import runpy

import numpy as np
import onnx
import pytest
import torch

from deformserve.export.bundle import read_manifest
from deformserve.export.custom import bundle_module
from deformserve.export.runtime.backends import FORMATS
from deformserve.export.runtime.selection import list_candidate_targets
from deformserve.models.errors import CheckpointError
from tests.support.images import encode_image, make_image
from tests.support.programs import ROOT
from tests.support.server import run_cli, start_server


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's module, and the directory of its bundle."""
    directory = tmp_path_factory.mktemp("custom")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text(), re.S)
    (directory / "example.py").write_text(code)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        torch.manual_seed(0)
        return runpy.run_path("example.py", run_name="__main__")["model"], directory / "bundle"


@pytest.mark.gpu
@pytest.mark.parametrize("runtime", FORMATS)
def test_bundle_module_matches_the_module_with_torchvision_operators(example, runtime):
    model, bundle = example
    assert type(model.deform).__module__.startswith("torchvision")
    image = make_image(size=(640, 416))
    with torch.no_grad():
        boxes, scores, labels, _ = model(torch.from_numpy(np.array(image))[None], torch.tensor([[416, 640]]))
    with start_server(bundle, runtime=runtime, workers=1) as service:
        result = service.detect_one(encode_image(image, "PNG"), threshold=0, offsets=True, overlay=True)
    actual = sorted(
        (*detection["box"], detection["score"], detection["label_id"]) for detection in result["detections"]
    )
    expected = sorted(torch.cat([boxes[0], scores.T, labels.T], 1).tolist())
    np.testing.assert_allclose(actual, expected, atol=0.006)


def test_bundle_module_exports_the_standard_deform_conv_node(example):
    _, bundle = example
    assert [node.op_type for node in onnx.load(bundle / "model.onnx").graph.node].count("DeformConv") == 1
    assert "Family: custom" in run_cli("inspect", bundle).stdout


class ConstantModule(torch.nn.Module):
    def __init__(self, *outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, pixels, sizes):
        return self.outputs


@pytest.mark.parametrize(
    ("labels", "message"),
    [(torch.zeros(2, 3), "must return .* it returned"), (torch.full((2, 3), 5), "label 5, but 1 labels")],
)
def test_bundle_module_names_a_contract_violation(tmp_path, labels, message):
    module = ConstantModule(torch.zeros(2, 3, 4), torch.zeros(2, 3), labels, torch.tensor([3, 3]))
    with pytest.raises(CheckpointError, match=message):
        bundle_module(module, tmp_path / "bundle", ["thing"])


def test_bundle_module_excludes_openvino(example):
    targets = list_candidate_targets(read_manifest(example[1]).artifacts, None, "auto", "auto")
    assert [target.runtime for target in targets] == list(FORMATS)
