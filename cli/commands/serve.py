import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from deformserve.cli.options import Device, Precision, Runtime, Size, load_settings
from deformserve.models.errors import DeformserveError


def serve(
    bundle: Annotated[
        Path | None, typer.Argument(help="A bundle directory from `export`. Default: the default detector.")
    ] = None,
    size: Size = None,
    host: Annotated[str | None, typer.Option(show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    device: Device = None,
    workers: Annotated[int | None, typer.Option(show_default="one per GPU, or one per four cores")] = None,
    runtime: Runtime = None,
    precision: Precision = None,
) -> None:
    """Serve a detector over HTTP."""
    import uvloop

    from deformserve.service import server
    from deformserve.service.default_bundle import find_bundle
    from deformserve.service.engine.placement import compute_placements
    from deformserve.service.observability.logs import start_background_logging

    settings = load_settings(
        bundle=bundle,
        size=size,
        host=host,
        http_port=port,
        device=device,
        workers=workers,
        runtime=runtime,
        precision=precision,
    )
    log_format = settings.log_format or ("text" if sys.stderr.isatty() else "json")
    settings = settings.model_copy(update={"log_format": log_format})
    log = start_background_logging(settings.log_level, log_format)
    # Until the server installs its handlers. SystemExit stops a first export, and there is nothing to reload yet.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        # Before a first export, so that a missing GPU is reported immediately.
        placements = compute_placements(settings)
        uvloop.run(server.serve(find_bundle(settings, placements[0].gpu), placements, settings, log))
    except (DeformserveError, OSError) as error:
        logging.getLogger(__name__).error("Cannot serve: %s", error)
        sys.exit(1)
