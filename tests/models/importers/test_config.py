"""Reading an MMDetection config from its syntax tree."""

import pytest

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.load import load_detector
from deformserve.models.importers.mmdetection.config import parse_embedded_config, read_config
from deformserve.models.importers.mmdetection.expressions import UnresolvedExpression
from tests.support.mmdetection import build_config, format_config


def test_import_does_not_execute_code_in_a_config(tmp_path, oracle_path):
    marker_path, config_path, config_text = tmp_path / "marker", tmp_path / "config.py", format_config(build_config())
    call = f"__import__('os').mkdir({str(marker_path)!r})"
    config_path.write_text(f"import os\nwork_dir = {call}\nbig = 9 ** 9 ** 9\n{config_text}")
    load_detector(oracle_path, config_path)
    for line in (call, f"model['backbone']['depth'] = {call}"):
        config_path.write_text(config_text + line)
        with pytest.raises(CheckpointError, match=r"line 3: .* cannot be evaluated without executing the config"):
            load_detector(oracle_path, config_path)
    assert not marker_path.exists()


def test_read_config_merges_bases_by_key_and_scopes_variables_to_their_file(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "a.py").write_text(
        "norm = dict(mean=1)\nstep = dict(type='N', **norm)\nmerged = dict(x=1, y=dict(z=2))"
    )
    (tmp_path / "base" / "b.py").write_text("size = (2 * 4 ** 2, -1 / 4)\nreplaced = dict(x=1)\nlist = [1, 2]")
    child_text = """'''A docstring.'''
_base_ = ['base/a.py', './base/b.py']
norm = dict(mean=5)
merged = dict(y=dict(w='a' + 'é'), count=len(_base_.list))
replaced = {'_delete_': True, 'y': {{_base_.size}}}
list = [3]
_base_.step.type = 'M'
"""
    (tmp_path / "child.py").write_bytes(child_text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(tmp_path / "child.py") == {
        "norm": {"mean": 5},
        "step": {"type": "M", "mean": 1},
        "merged": {"x": 1, "y": {"z": 2, "w": "aé"}, "count": 2},
        "size": (32, -0.25),
        "replaced": {"y": (32, -0.25)},
        "list": [3],
    }


@pytest.mark.parametrize(
    ("bases", "expected_message"),
    [("'child.py'", "itself"), ("'mmdet::x.py'", "no file"), ("['base.py'] * 2", "both set model")],
    ids=["cyclic", "missing", "conflicting"],
)
def test_read_config_rejects_invalid_bases(tmp_path, bases, expected_message):
    (tmp_path / "base.py").write_text("model = dict(x=1)\nnorm = 1")
    (tmp_path / "child.py").write_text(f"_base_ = {bases}")
    with pytest.raises(CheckpointError, match=expected_message):
        read_config(tmp_path / "child.py")


def test_parse_embedded_config_reads_concatenated_files_separately():
    base_text = "/a/base.py\nn = 1\nm = dict(a=n, b=2)\ngpus = range(8)\n\n"
    config = parse_embedded_config(f"{base_text}/a/child.py\n_base_ = 'base.py'\nn = 3\nm = dict(b=n)\n")
    assert config["m"] == {"a": 1, "b": 3}
    assert isinstance(config["gpus"], UnresolvedExpression)


def test_read_config_applies_update_pop_and_del(tmp_path):
    (tmp_path / "base.py").write_text("model = dict(head=dict(a=1, b=2), neck=3, steps=[1, 2, 3], unused=0)")
    child_text = """_base_ = 'base.py'
_base_.model.update(dict(head=dict(b=5)), extra=6)
neck = _base_.model.pop('neck')
_base_.model.pop('absent', None)
del _base_.model.steps[0], _base_.model['unused']
local = dict(head=dict(a=1))
local.update(head=dict(b=2))
temporary = 1
del temporary
"""
    (tmp_path / "child.py").write_text(child_text)
    # As in MMEngine, only an inherited dict merges the nested dicts of an update.
    assert read_config(tmp_path / "child.py") == {
        "model": {"head": {"a": 1, "b": 5}, "steps": [2, 3], "extra": 6},
        "neck": 3,
        "local": {"head": {"b": 2}},
    }


@pytest.mark.parametrize(
    "statement", ["a.pop('absent')", "del a['absent']", "a.update(f())", "a.clear()", "f().pop()", "a.pop(f(), 0)"]
)
def test_read_config_rejects_a_statement_whose_effect_is_unknown(tmp_path, statement):
    (tmp_path / "config.py").write_text(f"a = dict(x=1)\n{statement}")
    with pytest.raises(CheckpointError, match=r"line 2: .* cannot be evaluated"):
        read_config(tmp_path / "config.py")
