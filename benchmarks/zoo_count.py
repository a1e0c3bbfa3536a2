"""Counts the model zoo's deformable and SPP configs that the importer accepts: `python -m benchmarks.zoo_count PYTHON`.

PYTHON is the interpreter of an environment with mmdet, which is used only to find its configs.
"""

import logging
import re
from collections import Counter
from pathlib import Path

import torch
import typer

from benchmarks.report import print_table
from benchmarks.zoo import find_config_directory
from deformserve.models.detectors.architectures import build_detector
from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.config import read_config
from deformserve.models.importers.mmdetection.load import convert_config


def uses_deformable_sampling_or_spp(detector):
    """Return whether `detector` has a deformable convolution, pooling or attention layer, or an SPP block."""
    schema, pooler = detector.output_schema, getattr(detector.spec.roi_head, "pooler", None)
    has_deformable_pooling = pooler is not None and pooler.deformable
    return bool(
        schema.layers or schema.attention or schema.spp or "box_points" in schema.names or has_deformable_pooling
    )


def main(python: Path, rejected: str = typer.Option("", help="Print why each config that matches this is rejected.")):
    logging.disable(logging.WARNING)
    config_directory, counts, plain_count = find_config_directory(python), Counter(), 0
    for path in sorted(config_directory.rglob("*.py")):
        name = str(path.relative_to(config_directory))
        try:
            spec, _ = convert_config(read_config(path), path.stem, {}, prefer_config_labels=True)
        except CheckpointError as error:
            if rejected and re.search(rejected, name):
                print(f"{name}: {error}")
            continue
        with torch.device("meta"):
            is_counted = uses_deformable_sampling_or_spp(build_detector(spec))
        counts[spec.family] += is_counted
        plain_count += not is_counted
    print_table(
        "Accepted deformable and SPP configs", ["family", "configs"], [*counts.items(), ("all", counts.total())]
    )
    print(f"{plain_count} more are accepted that have neither")


if __name__ == "__main__":
    typer.run(main)
