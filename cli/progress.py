"""Progress on standard error. Rich is slow to import, so it is imported on first use."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from deformserve.cli.terminal import escape_control_characters
from deformserve.models.data.reporting import Reporter

if TYPE_CHECKING:
    from rich.console import Console


@cache
def _get_console() -> "Console":
    from rich.console import Console

    # Markup is disabled, because a file name may contain brackets.
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_status(line: str) -> None:
    """Print `line` above any progress bar, with its control characters escaped."""
    _get_console().print(escape_control_characters(line))


@contextmanager
def show_spinner() -> Iterator[Callable[[str], None]]:
    """Show a spinner if standard error is a terminal, and yield a function that prints a line above it."""
    with _get_console().status(""):
        yield print_status


@contextmanager
def show_progress(description: str, total: int, completed: int = 0) -> Iterator[Callable[[], None]]:
    """Show a progress bar from `completed` to `total` if `total` is above 1, and yield a function that adds 1."""
    if total <= 1:
        yield lambda: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Redirection prints standard output above the bar, on standard error, so it must not apply to a file or a pipe.
    with Progress(*columns, console=_get_console(), redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task(description, total=total, completed=completed)
        yield lambda: progress.advance(task)


CONSOLE_REPORTER = Reporter(print_status, show_progress)
