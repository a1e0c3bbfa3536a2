from pathlib import Path
from typing import Annotated, Any, Unpack

import typer

from deformserve.cli.options import Device, Precision, Runtime, Size
from deformserve.cli.request_options import add_request_options
from deformserve.service.schemas.params import Choices

_SAMPLING_PANEL = "Sampling points and bins"
_OUTPUT_PANEL = "Output files"


def _build_output_option(help: str, **constraints: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=_OUTPUT_PANEL, **constraints)


@add_request_options("view", "zoom", "legend", "overlay_format", "overlay_size", after="overlays", panel=_OUTPUT_PANEL)
@add_request_options(
    "offsets", "dilation", "detections", "pixels", "depth", "group", "layer", after="threshold", panel=_SAMPLING_PANEL
)
@add_request_options("threshold", after="precision")
def detect(
    files: Annotated[list[Path], typer.Argument(readable=False, help="Images, or directories to search for images.")],
    url: Annotated[str | None, typer.Option(help="A running service. Its API key is DEFORMSERVE_API_KEY.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="A bundle to run locally. Default: the default detector.")] = None,
    size: Size = None,
    device: Device = None,
    runtime: Runtime = None,
    precision: Precision = None,
    overlays: Annotated[Path | None, _build_output_option("A directory for the overlays.", file_okay=False)] = None,
    coco: Annotated[
        Path | None, _build_output_option("A .json file for the detections, as COCO results.", dir_okay=False)
    ] = None,
    annotations: Annotated[
        Path | None, _build_output_option("COCO annotations, whose ids --coco uses.", exists=True, dir_okay=False)
    ] = None,
    **choices: Unpack[Choices],
) -> None:
    """Detect objects in images, and print one line of JSON per image, in order.

    A file that fails is reported and skipped. The exit status is then 1.
    """
    if overlays is None and (choices["view"] or choices["zoom"] or choices["overlay_size"]):
        raise typer.BadParameter("requires --overlays DIR", param_hint="--view, --zoom, --overlay-size")
    if coco is None and annotations:
        raise typer.BadParameter("requires --coco FILE", param_hint="--annotations")
    from deformserve.cli.detection import print_detections
    from deformserve.cli.detectors import open_detector
    from deformserve.cli.files import build_overlay_paths
    from deformserve.models.data.discovery import find_images

    image_paths = find_images(files)
    overlay_format = choices["overlay_format"]
    assert overlay_format is not None  # The option has a default.
    overlay_paths = {} if overlays is None else build_overlay_paths(image_paths, overlays, overlay_format)
    choices["overlay"] = bool(overlay_paths)
    coco_results = None
    if coco is not None:
        from deformserve.models.data.results import CocoResults

        coco_results = CocoResults(coco, image_paths, annotations)
    with open_detector(url, bundle, size=size, device=device, runtime=runtime, precision=precision) as detector:
        failure_count = print_detections(detector, image_paths, choices, overlay_paths, coco_results)
    raise typer.Exit(1 if failure_count else 0)
