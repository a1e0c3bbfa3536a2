"""The `deformserve` command."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from deformserve.cli.commands.detect import detect
from deformserve.cli.commands.eval import evaluate
from deformserve.cli.commands.export import export
from deformserve.cli.commands.inspect import inspect
from deformserve.cli.commands.serve import serve
from deformserve.cli.commands.train import train
from deformserve.cli.terminal import escape_control_characters
from deformserve.models.errors import DeformserveError

app = typer.Typer(
    help="Export a deformable-ConvNet/SPP detector, and serve it over HTTP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(detect)
app.command()(export)
app.command("eval")(evaluate)
app.command()(train)
app.command()(inspect)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"deformserve {version('deformserve')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def _skip_final_collections() -> None:
    """Prevent the garbage collections at exit, which take a sixth of a short command's time."""
    # Triton prints a report of its objects that were not collected.
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    """Run the command line. Print an expected error without a traceback, and exit with status 1."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    atexit.register(_skip_final_collections)
    # httpx imports its own optional command line, and with it Click, Pygments and Rich, unless this import fails.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]
    try:
        app(prog_name="deformserve")
    except (DeformserveError, OSError) as error:
        sys.exit("\n".join(map(escape_control_characters, f"deformserve: {error}".split("\n"))))
