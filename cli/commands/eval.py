import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from deformserve.cli.dataset_options import AnnotationsPath, ImageDirectory
from deformserve.cli.options import Device, Precision, Runtime, Size


def evaluate(
    annotations_path: AnnotationsPath,
    image_directory: ImageDirectory,
    url: Annotated[str | None, typer.Option(help="A running service to evaluate.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="A bundle to evaluate. Default: the default detector.")] = None,
    size: Size = None,
    device: Device = None,
    runtime: Runtime = None,
    precision: Precision = None,
) -> None:
    """Measure COCO box AP on labeled images, and print it as JSON. Categories are matched by name."""
    from deformserve.cli.detectors import open_detector
    from deformserve.cli.evaluation import evaluate_detector

    detector_factory = partial(
        open_detector, url, bundle, size=size, device=device, runtime=runtime, precision=precision
    )
    report = json.dumps(evaluate_detector(annotations_path, image_directory, detector_factory), ensure_ascii=False)
    # JSON is UTF-8, whatever the locale's encoding.
    sys.stdout.buffer.write(f"{report}\n".encode(errors="backslashreplace"))
