"""Train, export and evaluate each paper's detector on synthetic deformed shapes: `python -m benchmarks.learning`."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import typer

from benchmarks.report import print_table
from tests.support.server import COMMAND
from tests.support.shapes import write_shapes

MODEL_ARGUMENTS = [("spp-net",), ("faster-rcnn",), ("faster-rcnn", "--plain"), ("r-fcn",), ("r-fcn", "--plain")]


def run_command(*arguments):
    """Run `deformserve` with no timeout and with its progress visible, and return its standard output."""
    return subprocess.check_output([*COMMAND, *map(str, arguments)], text=True)


def write_dataset(directory, image_count, seed):
    """Write a dataset, and return the command-line options that select it."""
    return "--annotations", write_shapes(directory, image_count, seed), "--images", directory


def main(steps: int = 300, seed: int = 0):
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        train_dataset = write_dataset(Path(directory, "train"), 400, seed=0)
        validation_dataset = write_dataset(Path(directory, "validation"), 150, seed=1)
        train_options = *train_dataset, "--trunk", "resnet18", "--size", 160, "--steps", steps, "--seed", seed
        bundle = Path(directory, "bundle")
        for index, model_arguments in enumerate(MODEL_ARGUMENTS):
            checkpoint, start_time = Path(directory, f"{index}.safetensors"), time.perf_counter()
            run_command("train", *model_arguments, *train_options, "-o", checkpoint)
            train_seconds = time.perf_counter() - start_time
            run_command("export", checkpoint, "-o", bundle)
            metrics = json.loads(run_command("eval", *validation_dataset, "--bundle", bundle))
            rows.append([" ".join(model_arguments), metrics["AP50"], metrics["AP75"], metrics["AP"], train_seconds])
    header = ["", "AP50", "AP75", "AP", "training seconds"]
    print_table(f"{steps} steps on 400 images, evaluated on 150 others", header, rows)


if __name__ == "__main__":
    typer.run(main)
