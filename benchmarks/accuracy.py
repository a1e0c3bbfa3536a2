"""Measures a running service's AP on the labeled COCO images, where they are present."""

import json

from benchmarks.images import COCO_DIRECTORY
from tests.support.server import run_cli


def measure_coco_ap(service):
    """Print the metrics of `service` and return its AP, or return None if there are no labeled images."""
    if not (annotations_path := COCO_DIRECTORY / "val.json").exists():
        print(f"Skipping AP: {annotations_path} does not exist")
        return None
    options = "--annotations", annotations_path, "--images", COCO_DIRECTORY / "val", "--url", service.url
    process = run_cli("eval", *options)
    assert process.returncode == 0, process.stderr
    print(process.stdout, end="")
    return json.loads(process.stdout)["AP"]
