"""`deformserve train`, as a process, for a few steps. benchmarks/learning.py trains each detector to convergence."""

import os
import re
import signal
import subprocess

import numpy as np
import psutil
import pytest

from deformserve.models.checkpoint import load_checkpoint
from deformserve.models.errors import DeformserveError
from deformserve.models.importers.hub import BACKBONES
from tests.support.server import COMMAND, run_cli, wait_until
from tests.support.shapes import CATEGORY_NAMES, write_shapes
from tests.support.targets import needs_gpu
from tests.support.training import train_in_process


@pytest.fixture(scope="module")
def annotations_path(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), 4, seed=0)


def build_arguments(family, annotations_path, output_path, *options, steps=12):
    paths = "--annotations", annotations_path, "--images", annotations_path.parent, "-o", output_path
    small_model = ["--trunk", "resnet18"] * (family != "default") + ["--size", 80, "--batch", 2, "--device", "cpu"]
    return ["train", family, *paths, "--steps", steps, *small_model, *options]


def spawn_training(arguments):
    """Start the command in its own process group, as a shell does."""
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, process_group=0)


def wait_for_line(process, text):
    assert any(text in line for line in process.stderr)


def parse_losses(process):
    return list(map(float, re.findall(r"loss (\S+)", process.stderr)))


def get_offset_weights(detector):
    return {name: weight for name, weight in detector.state_dict().items() if "offset" in name}


@pytest.mark.parametrize(("family", "offset_layer_count"), [("spp-net", 0), ("faster-rcnn", 4), ("r-fcn", 5)])
def test_train_lowers_the_loss_and_updates_the_offsets(annotations_path, tmp_path, family, offset_layer_count):
    process = run_cli(*build_arguments(family, annotations_path, tmp_path / "model.safetensors", steps=20))
    assert process.returncode == 0, process.stderr
    losses = parse_losses(process)
    assert np.mean(losses[-4:]) < 0.6 * losses[0]
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    detector = load_checkpoint(tmp_path / "model.safetensors")
    assert (detector.spec.labels, detector.spec.input.long_side) == (CATEGORY_NAMES, 80)
    assert [bool(weight.any()) for weight in get_offset_weights(detector).values()] == [True] * 2 * offset_layer_count


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", ["spp-net", "faster-rcnn", "r-fcn"])
def test_train_lowers_the_loss_on_a_gpu(annotations_path, tmp_path, family):
    try:
        BACKBONES["resnet18"].fetch_file("model.safetensors")
    except DeformserveError as error:
        pytest.skip(f"a GPU host may have no network: {error}")
    output_path = tmp_path / "model.safetensors"
    process = run_cli(*build_arguments(family, annotations_path, output_path, "--device", "cuda", steps=20))
    assert (process.returncode, "on cuda" in process.stderr) == (0, True), process.stderr
    losses = parse_losses(process)
    assert np.mean(losses[-4:]) < 0.6 * losses[0]
    assert load_checkpoint(output_path).spec.labels == CATEGORY_NAMES


def test_train_resumes_an_interrupted_run_to_the_same_weights(annotations_path, tmp_path):
    reference_path, resumed_path = tmp_path / "reference", tmp_path / "resumed"
    reference_arguments, arguments = (
        build_arguments("r-fcn", annotations_path, path, "--plain", "--seed", 7)
        for path in (reference_path, resumed_path)
    )
    assert run_cli(*reference_arguments).returncode == 0
    for signal_number, options in ((signal.SIGINT, []), (signal.SIGTERM, ["--resume"])):
        with spawn_training([*arguments, *options]) as process:
            wait_for_line(process, "Step ")
            # A terminal or a job scheduler also signals the loader's workers.
            os.killpg(process.pid, signal_number)
            assert "--resume" in process.stderr.read()
        assert process.returncode == 128 + signal_number
    assert "add --resume" in run_cli(*arguments).stderr
    assert "its seed was 7, and is now 8" in run_cli(*arguments, "--resume", "--seed", 8).stderr
    assert re.search("from step [1-9]", run_cli(*arguments, "--resume").stderr)
    assert resumed_path.read_bytes() == reference_path.read_bytes()
    assert get_offset_weights(load_checkpoint(reference_path)) == {}
    assert "exists, and is not overwritten" in run_cli(*reference_arguments).stderr


def test_train_leaves_no_loader_worker_when_it_is_killed(annotations_path, tmp_path):
    # At this size a batch exceeds the capacity of a pipe.
    with spawn_training(build_arguments("r-fcn", annotations_path, tmp_path / "model", "--size", 256)) as process:
        wait_for_line(process, "from step 0")
        workers = psutil.Process(process.pid).children()
        process.kill()

    def has_exited(worker):
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert workers
    wait_until(lambda: all(map(has_exited, workers)), 30)


def test_train_default_rejects_classes_that_detr_lacks(annotations_path, tmp_path):
    process = run_cli(*build_arguments("default", annotations_path, tmp_path / "model.safetensors"))
    assert (process.returncode, "ring, cross, triangle" in process.stderr) == (1, True)


def test_train_keeps_both_models_when_the_output_appears_during_the_run(annotations_path, tmp_path):
    output_path, other_names = tmp_path / "model.safetensors", ["model.safetensors", "model.1.safetensors"]
    with spawn_training(build_arguments("r-fcn", annotations_path, output_path, steps=6)) as process:
        wait_for_line(process, "from step 0")
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(DeformserveError, match="another run is training"):
                train_in_process(annotations_path, output_path)
            for name in other_names:
                (tmp_path / name).write_text(name)
        finally:
            process.send_signal(signal.SIGCONT)
        assert f"The trained model is in {tmp_path / 'model.2.safetensors'}" in process.stderr.read()
    assert process.returncode == 1
    assert [(tmp_path / name).read_text() for name in other_names] == other_names
    assert load_checkpoint(tmp_path / "model.2.safetensors").spec.labels == CATEGORY_NAMES
