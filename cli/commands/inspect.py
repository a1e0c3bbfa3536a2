"""The `inspect` command."""

from pathlib import Path
from typing import Annotated

import typer

from deformserve.cli.commands.export import ConfigOption


def inspect(
    source: Annotated[
        Path | None,
        typer.Argument(exists=True, metavar="[BUNDLE|CHECKPOINT]", help="Default: the default detector."),
    ] = None,
    config: ConfigOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Describe a bundle or a checkpoint: its family, labels, deformable layers and parity results."""
    from deformserve.cli.inspection import print_json, print_tables, summarize_source

    (print_json if as_json else print_tables)(summarize_source(source, config))
