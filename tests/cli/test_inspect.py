"""The `inspect` command."""

import json

from tests.support.mmdetection import FasterRcnn, build_config, copy_config_with, save_checkpoint
from tests.support.server import run_cli

CONFIG = build_config()


def test_inspect_prints_a_checkpoints_layers_as_json(tmp_path):
    path = save_checkpoint(FasterRcnn(CONFIG), tmp_path / "model.pth", CONFIG)
    report = json.loads(run_cli("inspect", path, "--json").stdout)
    assert (report["family"], len(report["layers"])) == ("Faster R-CNN", 13)
    # 11 pixels after the stem, 8 more for each of the first stage's three blocks, and 8 for this layer.
    expected = {"name": "trunk.stages.1.0.conv2", "version": 1, "input_stride": 4, "stride": 8, "receptive_field": 43}
    assert expected.items() <= report["layers"][0].items()


def test_inspect_prints_a_bundles_labels_layers_and_parity_results(bundle):
    output = run_cli("inspect", bundle).stdout
    for expected in ("Family: default", "<b>cat</b>", "neck.blocks.2", "model.pt", "error in fp16"):
        assert expected in output


def test_inspect_escapes_control_characters_from_a_checkpoint_in_its_error(tmp_path):
    config = copy_config_with(CONFIG, "model.backbone.\x1b[2J", 1)
    process = run_cli("inspect", save_checkpoint(FasterRcnn(CONFIG), tmp_path / "model.pth", config))
    assert (process.returncode, r"unsupported option `\x1b[2J`" in process.stderr) == (1, True)
