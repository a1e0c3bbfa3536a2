"""The `export` command."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from deformserve.export.runtime.backends import FORMATS, FormatName
from deformserve.models.spec import MAX_LONG_SIDE, MIN_LONG_SIDE

ConfigOption = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="An MMDetection config. It overrides the one in the checkpoint."),
]


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="Output directory: new, empty or a bundle.")],
    checkpoint: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="From `train` or MMDetection. Default: the default detector."),
    ] = None,
    format: Annotated[Literal[FormatName, "all"], typer.Option()] = "all",
    config: ConfigOption = None,
    images: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A directory of images to calibrate int8 and check the reduced precisions on. They are not stored.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            min=MIN_LONG_SIDE, max=MAX_LONG_SIDE, metavar="PIXELS", help="The long side that images are resized to."
        ),
    ] = None,
) -> None:
    """Export a detector to a bundle of ONNX, pt2 and TorchScript files, each checked against the eager model."""
    from safetensors.numpy import load_file

    from deformserve.cli.progress import show_spinner
    from deformserve.export.build import build_bundle
    from deformserve.export.default import DEFAULT_CALIBRATION_PATH
    from deformserve.models.data.images import read_calibration_images
    from deformserve.models.importers.load import load_detector
    from deformserve.service.observability.logs import configure_logging
    from deformserve.service.settings import DEFAULT_MAX_PIXELS

    configure_logging("info")
    # SystemExit unwinds the stack, which removes the staging directory.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    detector = load_detector(checkpoint, config)
    if size is not None:
        detector.set_long_side(size)
    with show_spinner() as report_progress:
        calibration_images = []
        if images is not None:
            calibration_images = read_calibration_images(
                images, detector.spec.input, report_progress, max_pixels=DEFAULT_MAX_PIXELS
            )
        manifest = build_bundle(
            detector,
            output,
            formats=tuple(FORMATS) if format == "all" else (format,),
            images=calibration_images,
            calibration=load_file(DEFAULT_CALIBRATION_PATH) if checkpoint is None else None,
            report_progress=report_progress,
        )
    print(f"Wrote {output}: {', '.join(artifact.file for artifact in manifest.artifacts)}")
