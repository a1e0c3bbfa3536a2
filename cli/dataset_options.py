"""The options that `train` and `eval` share."""

from pathlib import Path
from typing import Annotated

import typer

AnnotationsPath = Annotated[
    Path, typer.Option("--annotations", exists=True, dir_okay=False, help="An annotation file in COCO's format.")
]
ImageDirectory = Annotated[
    Path, typer.Option("--images", exists=True, file_okay=False, help="The directory of the labeled images.")
]
