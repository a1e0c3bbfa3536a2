"""Structured logging for the API process and the workers: a message and named fields, as text or JSON."""

import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import Any, Literal

import msgspec

LogFormat = Literal["text", "json"]

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The id of the current request, which is added to each line logged in its context."""

_MAX_QUEUED_LINES = 20_000
# PIPE_BUF. A pipe write of up to this size is atomic, so lines from different processes do not interleave.
_MAX_WRITE_BYTES = 4096
_WRITE_INTERVAL_SECONDS = 0.1
_FLUSH_TIMEOUT_SECONDS = 2


class LogLine(msgspec.Struct):
    """An unformatted log line. It is much cheaper to create than a `logging.LogRecord`."""

    created: float
    """Unix time in seconds."""
    level: int
    message: str
    fields: dict[str, object]

    @classmethod
    def from_record(cls, record: logging.LogRecord) -> "LogLine":
        """Convert `record`. Call this on the thread that logged it, whose context has the `request_id`."""
        fields: dict[str, object] = {} if (current_id := request_id.get()) is None else {"request_id": current_id}
        if record.exc_info:
            fields["exception"] = "".join(traceback.format_exception(*record.exc_info))
        return cls(record.created, record.levelno, record.getMessage(), fields)

    def format_text(self) -> str:
        """Return the time, level, process id and message, followed by the fields as `name=value`."""
        timestamp = datetime.fromtimestamp(self.created).isoformat(" ", "milliseconds")
        # Values are quoted and escaped, because they may contain client input.
        fields = "".join(
            f"\n{value}" if name == "exception" else f" {name}={json.dumps(value)}"
            for name, value in self.fields.items()
        )
        return f"{timestamp} {logging.getLevelName(self.level)} [{os.getpid()}] {self.message}{fields}"

    def encode_text(self) -> bytes:
        """Return `format_text` as UTF-8, with a trailing newline."""
        return f"{self.format_text()}\n".encode(errors="backslashreplace")

    def encode_json(self) -> bytes:
        """Return a JSON object with `time`, `level`, `pid`, `message` and the fields, with a trailing newline."""
        timestamp, level = datetime.fromtimestamp(self.created, UTC), logging.getLevelName(self.level).lower()
        entry = {"time": timestamp, "level": level, "pid": os.getpid(), "message": self.message, **self.fields}
        try:
            return msgspec.json.encode(entry) + b"\n"
        except UnicodeEncodeError:  # A file name may contain bytes that are not UTF-8.
            return json.dumps(entry | {"time": timestamp.isoformat()}).encode() + b"\n"


_LogLineQueue = SimpleQueue[LogLine | threading.Event]
"""An event is a flush request. The listener sets it once all earlier lines are written."""


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return LogLine.from_record(record).format_text()


class _StderrListener(QueueListener):
    """Writes queued lines to stderr in batches.

    It uses no `StreamHandler`, because `logging.shutdown` would wait for that handler's lock while a write is blocked.
    """

    queue: _LogLineQueue

    def __init__(self, queue: _LogLineQueue, encode_line: Callable[[LogLine], bytes]) -> None:
        super().__init__(queue)
        self._encode_line, self._buffer = encode_line, bytearray()

    def dequeue(self, block: bool) -> Any:
        if self.queue.empty() and self._buffer:
            self._write_buffer()
            # Let lines accumulate: waking this thread for each one would cost more than formatting it.
            time.sleep(_WRITE_INTERVAL_SECONDS)
        return self.queue.get(block)

    def handle(self, record: Any) -> None:
        if isinstance(record, threading.Event):
            self._write_buffer()
            record.set()
            return
        encoded_line = self._encode_line(record)
        if len(self._buffer) + len(encoded_line) > _MAX_WRITE_BYTES:
            self._write_buffer()
        self._buffer += encoded_line

    def _write_buffer(self) -> None:
        with suppress(OSError):
            while self._buffer:
                del self._buffer[: os.write(sys.stderr.fileno(), self._buffer)]
        self._buffer.clear()


class BackgroundLogHandler(QueueHandler):
    """A handler that never blocks on stderr. It drops and counts lines while its queue is full."""

    queue: _LogLineQueue
    listener: QueueListener

    def __init__(self, encode_line: Callable[[LogLine], bytes]) -> None:
        """Create the handler. Nothing is written until `listener.start()` is called."""
        # `queue.Queue` has a size limit, but its Python-level locking would add to the cost of each request.
        super().__init__(SimpleQueue())
        self.listener, self._dropped_count = _StderrListener(self.queue, encode_line), 0

    def prepare(self, record: logging.LogRecord) -> LogLine:
        return LogLine.from_record(record)

    def enqueue(self, record: Any) -> None:
        self.enqueue_line(record)

    def enqueue_line(self, line: LogLine) -> None:
        """Queue `line`. Hot paths call this directly, to avoid the cost of a `logging.LogRecord`."""
        if self.queue.qsize() >= _MAX_QUEUED_LINES:
            self._dropped_count += 1
            return
        if self._dropped_count:
            message = f"{self._dropped_count} lines were dropped: the log is read too slowly"
            self.queue.put(LogLine(line.created, logging.WARNING, message, {}))
            self._dropped_count = 0
        self.queue.put(line)

    def flush(self) -> None:
        """Wait until the queued lines are written. Unlike `QueueListener.stop`, this has a timeout."""
        self.queue.put(flushed := threading.Event())
        flushed.wait(_FLUSH_TIMEOUT_SECONDS)


def _install_handler(handler: logging.Handler, level: str, replace_existing: bool) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=replace_existing)
    logging.getLogger("deformserve").setLevel(level.upper())
    # It logs a warning for each malformed body, which the error response already reports.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def configure_logging(level: str) -> None:
    """Log text to stderr synchronously, unless the root logger already has a handler. Commands use this."""
    (handler := logging.StreamHandler()).setFormatter(_TextFormatter())
    _install_handler(handler, level, replace_existing=False)


def start_background_logging(level: str, log_format: LogFormat) -> BackgroundLogHandler:
    """Send all log records and warnings to stderr through a background thread, and return the root handler.

    A process that exits with `os._exit` must call `logging.shutdown` first, to flush the queue.
    """
    handler = BackgroundLogHandler(LogLine.encode_json if log_format == "json" else LogLine.encode_text)
    handler.listener.start()
    _install_handler(handler, level, replace_existing=True)
    logging.captureWarnings(True)
    return handler
