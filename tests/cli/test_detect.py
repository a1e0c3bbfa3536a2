"""`deformserve detect`, as a process."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import psutil
import pytest

from deformserve.client import Client
from deformserve.models.data.results import CocoResults
from deformserve.models.errors import DeformserveError
from tests.support.images import decode_image, encode_image, make_encoded_image, make_image
from tests.support.server import COMMAND, run_cli
from tests.support.tiny import SPEC

IMAGE_NAMES = ["images/a.PNG", "images/a.jpg", "images/deep/[red]a.jpg", "images/z \\xff.png"]


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """Four images of different widths, a text file and a hidden file."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images" / "deep").mkdir(parents=True)
    for index, name in enumerate(IMAGE_NAMES):
        (tmp_path / name.replace("\\xff", "\udcff")).write_bytes(make_encoded_image(index, (160 + index, 120)))
    for name in ("notes.txt", "._a.jpg"):
        (tmp_path / "images" / name).write_text("not an image")
    return tmp_path / "images"


def parse_results(process):
    return list(map(json.loads, process.stdout.splitlines()))


@pytest.mark.parametrize("is_remote", [True, False])
def test_detect_prints_results_in_order_and_continues_after_bad_files(image_directory, service, bundle, is_remote):
    (image_directory / "b\x1b[2J.jpg").write_bytes(encode_image(make_image(), "JPEG")[:900])
    detector_options = ["--url", service.url] if is_remote else ["--bundle", bundle, "--precision", "fp32"]
    options = ["--threshold", 0, "--offsets", "--detections", "0,2", "--pixel", "3,4", "--depth", 1]
    process = run_cli("detect", "gone.jpg", "images", *detector_options, *options)
    assert process.returncode == 1
    assert [(result["name"], result["width"]) for result in parse_results(process)] == list(
        zip(IMAGE_NAMES, range(160, 164), strict=True)
    )
    actual = parse_results(process)[0]
    expected = service.detect_one(
        make_encoded_image(), threshold=0, offsets=True, detections="0,2", pixel="3,4", depth=1
    )
    assert list(map(set, (actual, *actual["detections"]))) == list(map(set, (expected, *expected["detections"])))
    np.testing.assert_allclose(
        *([detection["box"] for detection in result["detections"]] for result in (actual, expected)), atol=0.011
    )
    for message in ("gone.jpg: No such file", r"b\x1b[2J.jpg: the image is corrupt", "6/6", "2 of 6 files failed"):
        assert message in process.stderr
    assert "\x1b" not in process.stderr


def test_detect_writes_distinct_overlays_and_skips_them_as_inputs(image_directory, service):
    overlay_options = "--overlays", "images", "--view", "bins", "--overlay-format", "png"
    for _ in range(2):
        process = run_cli("detect", "images", "--url", service.url, *overlay_options)
        assert (process.returncode, len(parse_results(process))) == (0, 4)
        assert "overlay" not in parse_results(process)[0]
    widths = sorted(decode_image(path.read_bytes()).width for path in image_directory.rglob("*.overlay.png"))
    assert widths == [160, 161, 162, 163]
    assert (image_directory / "a.PNG.overlay.png").read_bytes() == service.detect(
        make_encoded_image(), {"Accept": "image/png"}, view="bins"
    ).content


def test_coco_results_take_ids_from_the_annotations_or_the_file_names(image_directory, service, tmp_path):
    for number in (7, 12):
        (tmp_path / f"{number:012}.jpg").write_bytes(make_encoded_image(number))
    detections = service.detect_one(make_encoded_image(7), threshold=0)["detections"]
    arguments = "detect", "000000000007.jpg", "000000000012.jpg", "--url", service.url, "--threshold", 0
    assert run_cli(*arguments, "--coco", "out/results.json").returncode == 0
    entries = json.loads((tmp_path / "out/results.json").read_text())
    x1, y1, x2, y2 = detections[0]["box"]
    box = pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.02)
    assert entries[0] == {
        "image_id": 7,
        "category_id": detections[0]["label_id"],
        "bbox": box,
        "score": detections[0]["score"],
    }
    assert [entry["image_id"] for entry in entries] == [7] * 6 + [12] * 6

    images = [{"id": 1, "file_name": "000000000012.jpg"}, {"id": 2, "file_name": f"{tmp_path.name}\\000000000007.jpg"}]
    categories = [{"id": 50 + index, "name": name.upper()} for index, name in enumerate(SPEC.labels)]
    (tmp_path / "labels.json").write_text(json.dumps({"images": images, "annotations": [], "categories": categories}))
    assert run_cli(*arguments, "--coco", "out/results.json", "--annotations", "labels.json").returncode == 0
    expected_entries = [
        entry | {"image_id": {7: 2, 12: 1}[entry["image_id"]], "category_id": 50 + entry["category_id"]}
        for entry in entries
    ]
    assert json.loads((tmp_path / "out/results.json").read_text()) == expected_entries

    assert run_cli(*arguments, "images/a.jpg", "--coco", "out/results.json").returncode == 0
    image_ids = {entry["image_id"] for entry in json.loads((tmp_path / "out/results.json").read_text())}
    assert image_ids == {"000000000007.jpg", "000000000012.jpg", "images/a.jpg"}


def test_coco_results_are_unchanged_when_every_image_fails(image_directory, service, tmp_path):
    # As release 0.2.1 writes it.
    content = b'[{"image_id":7,"category_id":1,"bbox":[8.0,8.25,175.1,184.0],"score":0.9871}]'
    (tmp_path / "results.json").write_bytes(content)
    process = run_cli("detect", "mistyped/", "images/notes.txt", "--url", service.url, "--coco", "results.json")
    assert (process.returncode, "every image failed" in process.stderr) == (1, True)
    assert (tmp_path / "results.json").read_bytes() == content


ENTRY = {"image_id": 7, "category_id": 1, "bbox": [8.0, 8.25, 175.1, 184.0], "score": 0.9871}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([ENTRY]),
        json.dumps([ENTRY | {"segmentation": []}], separators=(",", ":")),
        json.dumps([ENTRY | {"score": 0.98712345}], separators=(",", ":")),
        json.dumps([ENTRY], separators=(",", ":"), sort_keys=True),
    ],
    ids=["whitespace", "segmentation", "precision", "key order"],
)
def test_coco_results_do_not_replace_those_of_another_tool(image_directory, service, tmp_path, content):
    path, image_path = tmp_path / "results.json", image_directory / "a.jpg"
    results = CocoResults(path, [image_path], None)
    with Client(service.url) as client:
        results.add_detections(image_path, client.detect(image_path, threshold=0).detections, "a.jpg")
    path.write_text(content)
    with pytest.raises(DeformserveError, match=r"during the run.*results\.1\.json"):
        results.write_file(print)
    with pytest.raises(DeformserveError, match="was not written by `detect --coco`"):
        CocoResults(path, [image_path], None)
    assert path.read_text() == content
    assert len(json.loads((tmp_path / "results.1.json").read_text())) == 6


def test_coco_results_keep_the_mode_and_the_link_of_the_file_that_they_replace(image_directory, service, tmp_path):
    (target := tmp_path / "target.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(target)
    image_path = image_directory / "a.jpg"
    results = CocoResults(link, [image_path], None)
    with Client(service.url) as client:
        results.add_detections(image_path, client.detect(image_path, threshold=0).detections, "a.jpg")
    results.write_file(print)
    assert (len(json.loads(target.read_text())), target.stat().st_mode & 0o777, link.is_symlink()) == (6, 0o600, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["images/a.jpg", "link.jpg", "--overlays", "."], "is one of the inputs"),
        (["images", "--coco", "images/notes.txt"], ".json file"),
        (["images", "--coco", "labels.json"], "is not overwritten"),
        (["images", "--layer", "none"], "layers are neck.blocks.0"),
        (["images", "--view", "points"], "--overlays"),
        (["images", "--pixel", "3"], "--pixel"),
        (["images", "--bundle", "b"], "its own bundle"),
        (["images", "--size", "800"], "its own bundle, size"),
        (["images", "--size", "31"], "'--size'"),
        (["empty"], "contains no images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_detect_reports_invalid_arguments_once_and_changes_no_file(
    image_directory, service, tmp_path, arguments, expected_message
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "labels.json").write_text('{"images": []}')
    (tmp_path / "link.jpg").write_bytes(make_encoded_image())
    (tmp_path / "link.jpg.overlay.jpg").symlink_to("link.jpg")
    original_contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    process = run_cli("detect", *arguments, "--url", service.url)
    assert (process.returncode > 0, process.stdout, process.stderr.count(expected_message)) == (True, "", 1)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == original_contents


def test_detect_writes_results_to_a_pipe_with_progress_on_a_terminal(image_directory, service):
    master_fd, terminal_fd = pty.openpty()
    command = [*COMMAND, "detect", "images", "--url", service.url]
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(terminal_fd)
    with os.fdopen(master_fd, "rb", 0) as terminal:
        assert b"Detecting" in terminal.read(1 << 16)
    assert len(parse_results(process)) == 4


def test_detect_stops_its_workers_on_sigint(image_directory, bundle):
    command = [*COMMAND, "detect", *["images"] * 500, "--bundle", bundle, "--precision", "fp32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert workers and not psutil.wait_procs(workers, 10)[1]


def test_detect_exits_on_sigint_while_the_service_is_unresponsive(image_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*COMMAND, "detect", "images", "--url", f"127.0.0.1:{listener.getsockname()[1]}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, listener.accept()[0] as connection:
            connection.recv(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130


def test_detect_of_one_image_with_url_imports_no_slow_module(service, tmp_path):
    (image_path := tmp_path / "image.png").write_bytes(make_encoded_image())
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "detect", image_path, "--url", service.url]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported_modules & {"httpx", "rich", "pygments", "multiprocessing", "numpy"} == {"httpx"}
    assert len(parse_results(process)) == 1


def test_help_option_imports_no_slow_module():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "detect", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert imported_modules & {"typer", "torch", "numpy", "httpx", "fastapi"} == {"typer"}
    assert "--overlays" in process.stdout


def test_version_option_prints_the_installed_version():
    assert run_cli("--version").stdout == f"deformserve {version('deformserve')}\n"
