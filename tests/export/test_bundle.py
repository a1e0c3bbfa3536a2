"""A bundle's manifest, its verified snapshot and its atomic replacement."""

import pytest

from deformserve.export.bundle import REFERENCE_CASES_FILE, BundleError, read_manifest, stage_directory
from tests.support.bundles import edit_manifest
from tests.support.server import run_cli


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2", "model.pt", REFERENCE_CASES_FILE])
def test_serve_names_the_file_with_one_flipped_bit(bundle_copy, file):
    content = bytearray((bundle_copy / file).read_bytes())
    content[len(content) // 2] ^= 1
    (bundle_copy / file).write_bytes(content)
    result = run_cli("serve", bundle_copy, "--port", 0)
    assert result.returncode == 1
    assert f"{file} is corrupt" in result.stderr
    assert "Traceback" not in result.stderr


def test_read_manifest_rejects_a_later_format(bundle_copy):
    edit_manifest(bundle_copy, lambda manifest: manifest.update(format_version=99, spec="an unknown schema"))
    with pytest.raises(BundleError, match="bundle format 99"):
        read_manifest(bundle_copy)


def test_stage_directory_never_overwrites_files_outside_a_bundle(bundle_copy, tmp_path):
    (other_directory := tmp_path / "site").mkdir()
    (other_directory / "manifest.json").write_text("{}")
    (bundle_copy / "notes.txt").write_text("user data")
    for path in (other_directory, bundle_copy, bundle_copy / "notes.txt"):
        with pytest.raises(BundleError, match="not overwritten"), stage_directory(path):
            pass
    assert (bundle_copy / "notes.txt").read_text() == "user data"


def test_stage_directory_keeps_the_permissions_of_an_empty_directory_and_of_a_bundle(bundle_copy, tmp_path):
    (empty_directory := tmp_path / "empty").mkdir(0o700)
    bundle_copy.chmod(0o750)
    (bundle_copy / "manifest.json").chmod(0o640)
    (bundle_copy / "model.onnx").chmod(0o600)
    for directory in (empty_directory, bundle_copy):
        with stage_directory(directory) as staging_directory:
            for name in ("model.onnx", "added.onnx"):
                (staging_directory / name).touch(0o644)
    paths = empty_directory, bundle_copy, bundle_copy / "model.onnx", bundle_copy / "added.onnx"
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o750, 0o600, 0o640]


def test_stage_directory_leaves_only_the_old_bundle_after_an_interrupt(bundle_copy):
    digest = read_manifest(bundle_copy).digest
    with pytest.raises(KeyboardInterrupt), stage_directory(bundle_copy) as staging_directory:
        (staging_directory / "model.onnx").write_bytes(b"partial")
        raise KeyboardInterrupt
    assert read_manifest(bundle_copy).digest == digest
    assert list(bundle_copy.parent.iterdir()) == [bundle_copy]
