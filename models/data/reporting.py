"""The callbacks through which a long-running function reports to its caller."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple


class Reporter(NamedTuple):
    report_status: Callable[[str], None]
    """Receives one line of text."""
    track_progress: Callable[[str, int, int], AbstractContextManager[Callable[[], None]]]
    """Receives a task's description, total count and completed count. Its context gives a function that adds 1."""


LOG_REPORTER = Reporter(logging.getLogger(__name__).info, lambda *_: nullcontext(lambda: None))
"""Logs status lines, and discards progress."""
