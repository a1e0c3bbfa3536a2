"""Opens the detector that a command uses."""

from pathlib import Path

import typer

from deformserve.cli.options import load_settings
from deformserve.client import Client, Detector


def open_detector(url: str | None, bundle: Path | None, **overrides: str | int | None) -> Detector:
    """Return a client of the service at `url`, or if that is None, a detector with its own worker processes.

    Args:
        overrides: the `size`, `device`, `runtime` and `precision` settings.
    """
    if url is None:
        from deformserve.cli.pooled import PooledDetector

        return PooledDetector(load_settings(bundle=bundle, **overrides))
    if bundle or any(overrides.values()):
        raise typer.BadParameter(
            "a running service has its own bundle, size, device, runtime and precision", param_hint="--url"
        )
    return Client(url)
