"""Render the figures in docs/ with the default detector and a public-domain image: `python -m benchmarks.figures`."""

from pathlib import Path

import typer
from PIL import Image

from deformserve.client.local import LocalDetector
from tests.support.images import SHARED_DIRECTORY, decode_image

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
GAP_PIXELS = 8


def save_figure(detector, image_path, file_name, panels):
    """Save a montage of overlays. Each of `panels` is its left, top and width in pixels, and its request parameters."""
    overlays = {}
    for left, top, width, params in panels:
        result = detector.detect(image_path, overlay_format="png", overlay_size=width, **params)
        overlays[left, top] = decode_image(result.overlay)
    size = [max(origin[axis] + overlay.size[axis] for origin, overlay in overlays.items()) for axis in (0, 1)]
    figure = Image.new("RGB", size, "white")
    for origin, overlay in overlays.items():
        figure.paste(overlay, origin)
    figure.save(DOCS_DIRECTORY / file_name, quality=82, subsampling=0, optimize=True)


def main(bundle: Path | None = None, image: Path = SHARED_DIRECTORY / "images" / "refs" / "colour.png"):
    points, bins = {"view": "points", "depth": 3}, {"view": "bins", "zoom": True}
    dilation, pyramid = {"view": "dilation"}, {"view": "pyramid", "zoom": True}
    overlay_panels = [
        (0, 0, 928, points),
        (928 + GAP_PIXELS, 0, 459, {"view": "bins"}),
        (928 + GAP_PIXELS, 344 + GAP_PIXELS, 459, dilation),
    ]
    views = [{"view": "overview"}, {"view": "sampling"}, points, bins, pyramid, dilation]
    origins = [(column * (512 + GAP_PIXELS), row * (384 + GAP_PIXELS)) for row in range(2) for column in range(3)]
    view_panels = [(*origin, 512, params) for origin, params in zip(origins, views, strict=True)]
    with LocalDetector(bundle, precision="fp32") as detector:
        save_figure(detector, image, "overlay.jpg", overlay_panels)
        save_figure(detector, image, "views.jpg", view_panels)


if __name__ == "__main__":
    typer.run(main)
