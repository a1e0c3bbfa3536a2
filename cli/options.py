"""Options that several commands take, and the settings that they override."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from deformserve.export.runtime import backends
from deformserve.models.spec import MAX_LONG_SIDE, MIN_LONG_SIDE

if TYPE_CHECKING:
    from deformserve.service.settings import Settings

Size = Annotated[
    int | None,
    typer.Option(
        min=MIN_LONG_SIDE,
        max=MAX_LONG_SIDE,
        metavar="PIXELS",
        show_default="640",
        help="The long side that the default detector resizes images to. 800 or 1024 is more accurate, and slower.",
    ),
]
Device = Annotated[str | None, typer.Option(help="auto (every GPU, or else the CPU), cpu, cuda or cuda:N,N,...")]
Runtime = Annotated[
    Literal["auto", backends.BackendName] | None,
    typer.Option(help="auto selects the fastest that passes the parity check."),
]
Precision = Annotated[
    Literal["auto", backends.Precision] | None,
    typer.Option(help="auto selects the fastest that passes the parity check."),
]


def load_settings(**overrides: object) -> "Settings":
    """Return the environment's settings with the `overrides` that are not None, and configure logging."""
    from deformserve.service.observability.logs import configure_logging
    from deformserve.service.settings import read_settings

    settings = read_settings(**overrides)
    configure_logging(settings.log_level)
    return settings
