"""The HTTP protocol class, which adds the connection limits that uvicorn delegates to a reverse proxy.

Each override names the uvicorn behavior that requires it, as of uvicorn 0.59. The tests are in test_limits.py and
test_memory_limits.py.
"""

import asyncio
import weakref
from typing import Any

from deformserve.service.http.observability import ERROR_CODE_KEY
from deformserve.service.http.upgrade import NoUpgradeProtocol

DISCONNECTED_KEY = "deformserve.disconnected"
"""The ASGI scope key of a future that completes when the connection closes."""

_MAX_HEADER_BYTES = 64 << 10
_LINGER_TIMEOUT_SECONDS = 10
# A client that reads at least this fast never times out, whatever the size of its response.
_MIN_READ_BYTES_PER_SECOND = 1 << 20


class _BufferedTransport:
    """A transport wrapper with write coalescing and a lingering close."""

    def __init__(self, transport: asyncio.Transport, protocol: "HttpProtocol") -> None:
        self._transport, self._loop = transport, protocol.loop
        # With a reference cycle, closed connections would accumulate until a full garbage collection.
        self._protocol: HttpProtocol = weakref.proxy(protocol)
        self._send_buffer: list[bytes | memoryview] = []
        self.is_lingering = False
        self.response_byte_count = 0
        """The number of bytes of the current response that have been written."""

    def write(self, data: bytes | memoryview) -> None:
        # uvicorn writes a response's headers and body separately, which takes two system calls and two TCP segments.
        if not self._send_buffer:
            self._loop.call_soon(self._flush_buffer)
        self._send_buffer.append(data)
        self.response_byte_count += len(data)

    def _flush_buffer(self) -> None:
        chunks, self._send_buffer = self._send_buffer, []
        if not self.is_closing():
            self._transport.writelines(chunks)

    def is_closing(self) -> bool:
        return self.is_lingering or self._transport.is_closing()

    def close(self) -> None:
        self._flush_buffer()
        if self.is_closing() or not self._protocol.is_receiving:
            self._transport.close()
            return
        # uvicorn closes immediately. With unread input, the kernel then sends a TCP reset, and a client that is still
        # uploading loses the error response. So half-close, and discard input until EOF or the timeout.
        self.is_lingering = True
        self._transport.write_eof()
        self._protocol.flow.resume_reading()
        self._protocol.start_close_timer(_LINGER_TIMEOUT_SECONDS)


class HttpProtocol(NoUpgradeProtocol):
    """uvicorn's httptools protocol, with limits on the size and duration of request headers, and on slow readers."""

    def __init__(self, response_timeout: float, **uvicorn_arguments: Any) -> None:
        """Create the protocol for one connection.

        Args:
            response_timeout: The seconds by which a client may fall behind the minimum read rate.
            uvicorn_arguments: The arguments of `HttpToolsProtocol`.
        """
        super().__init__(**uvicorn_arguments)
        self.is_receiving = False
        """Whether a request's headers or body are incomplete."""
        self._header_byte_count: int | None = 0
        """None from the end of a request's headers until the end of its body."""
        self._close_timer: asyncio.TimerHandle | None = None
        self._response_timeout = response_timeout
        self._response_timer: asyncio.TimerHandle | None = None
        self._first_pause_time: float | None = None
        self._has_response_timed_out = False
        # ASGI reports a disconnection only through `receive`, which would take a second task for each request.
        self._disconnected: asyncio.Future[None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # So that `send` waits until the kernel has every earlier byte, and the response timer covers all unsent bytes.
        transport.set_write_buffer_limits(0)
        self._buffered_transport, self._abort_transport = _BufferedTransport(transport, self), transport.abort
        self.transport = self._buffered_transport  # type: ignore[assignment]
        # uvicorn starts its keep-alive timer only after a response, so a client that sends nothing has no timeout.
        self.start_close_timer(self.timeout_keep_alive)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_receiving = False
        self._cancel_close_timer()
        self._cancel_response_timer()
        # `TimeoutError` comes from the kernel's TCP_USER_TIMEOUT.
        if self.flow.write_paused and (self._has_response_timed_out or isinstance(exc, TimeoutError)):
            self.scope[ERROR_CODE_KEY] = "slow_reader"  # type: ignore[literal-required]
        self._disconnected.set_result(None)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        # uvicorn has no write timeout, so a slow reader would occupy its part of `queue_mb` indefinitely.
        if self._first_pause_time is None:
            self._first_pause_time = self.loop.time()
        timeout = self._response_timeout + self._buffered_transport.response_byte_count / _MIN_READ_BYTES_PER_SECOND
        self._response_timer = self.loop.call_at(self._first_pause_time + timeout, self._abort_slow_reader)

    def resume_writing(self) -> None:
        self._cancel_response_timer()
        super().resume_writing()

    def _cancel_response_timer(self) -> None:
        if self._response_timer is not None:
            self._response_timer.cancel()

    def _abort_slow_reader(self) -> None:
        self._has_response_timed_out = True
        self._abort_transport()

    def start_close_timer(self, timeout: float) -> None:
        """Abort the connection after `timeout` seconds. This replaces any earlier close timer."""
        self._cancel_close_timer()
        self._close_timer = self.loop.call_later(timeout, self._abort_transport)

    def _cancel_close_timer(self) -> None:
        if self._close_timer is not None:
            self._close_timer.cancel()
            self._close_timer = None

    def data_received(self, data: bytes | memoryview) -> None:
        if self._buffered_transport.is_lingering:
            return
        was_reading_headers, cycle = self._header_byte_count is not None, self.cycle
        super().data_received(data)
        if self.cycle is not cycle:
            return
        # uvicorn limits the header size only with its slower h11 parser.
        if was_reading_headers:
            self._header_byte_count = (self._header_byte_count or 0) + len(data)
            if self._header_byte_count > _MAX_HEADER_BYTES and not self._buffered_transport.is_closing():
                self.send_400_response(
                    f"request headers are at least {self._header_byte_count} bytes; "
                    f"the limit is {_MAX_HEADER_BYTES >> 10} kB"
                )
        # uvicorn cancels its keep-alive timer on any input. With no request in progress, that input is incomplete
        # headers or the body of a rejected request, and neither has another timeout.
        if self._close_timer is None and (cycle is None or cycle.response_complete):
            self.start_close_timer(self.timeout_keep_alive)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.is_receiving = True
        self.scope[DISCONNECTED_KEY] = self._disconnected  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._header_byte_count = None
        self._cancel_close_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        # uvicorn copies each chunk into a bytearray, and out of it again. Appended to b"", a chunk is not copied.
        if not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        elif isinstance(self.cycle.body, bytes):
            self.cycle.body = bytearray(self.cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count, self.is_receiving = 0, False
        # uvicorn pauses reading after a large chunk, even the last one, and a disconnection would then go undetected.
        if not self.pipeline:
            self.flow.resume_reading()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._first_pause_time, self._buffered_transport.response_byte_count = None, 0
        # uvicorn keeps the unread body of a rejected request until the next request, and `queue_mb` does not count it.
        if self.cycle.response_complete:
            self.cycle.body = bytearray()
        super().on_response_complete()
