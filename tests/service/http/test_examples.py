"""The examples in the README and the manual run as they are written, against the tiny detector."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support.images import encode_image, make_image
from tests.support.programs import ROOT
from tests.support.server import build_environment

PAGES = "README.md", "docs/api.md", "docs/sampling.md", "docs/clients.md"


def collect_examples():
    """Yield every Python block, and every shell line that runs a detection. Other lines install, serve or train."""
    for page in PAGES:
        for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
            if language == "python":
                yield pytest.param([sys.executable, "-c"], block, id=f"{page}-python")
            else:
                for line in re.findall(r"^(?:curl|printf|\S*deformserve detect) .*", block.replace("\\\n", ""), re.M):
                    yield pytest.param(["bash", "-o", "pipefail", "-c"], line, id=f"{page}-shell")


def test_docs_have_examples_on_every_page():
    assert {example.id.rpartition("-")[0] for example in collect_examples()} == set(PAGES)


@pytest.mark.skipif(shutil.which("curl") is None, reason="curl is not installed")
@pytest.mark.parametrize(("interpreter", "example"), list(collect_examples()))
def test_docs_example_runs(service, bundle, tmp_path, interpreter, example):
    (tmp_path / "images").mkdir()
    for name in ("image.jpg", "images/a.jpg", "images/b.jpg"):
        (tmp_path / name).write_bytes(encode_image(make_image(), "JPEG"))
    example = example.replace("localhost:8000", service.url.removeprefix("http://")).replace("curl ", "curl --fail ")
    example = example.replace(".venv/bin/", "")
    environment = build_environment(default_bundle=bundle, precision="fp32") | {"no_proxy": "*"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    process = subprocess.run([*interpreter, example], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    output_paths = [tmp_path / name for name in re.findall(r"\w+\.png", example)]
    for path in output_paths:
        with Image.open(path) as image:
            assert (image.format, image.width / image.height) == ("PNG", 4 / 3)
    assert output_paths or re.search(r'"width":160|\d+\.\d+', process.stdout)
