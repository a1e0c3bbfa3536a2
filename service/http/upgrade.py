"""Serves a request that offers a protocol upgrade, such as `Upgrade: h2c`, as an ordinary HTTP/1.1 request.

Java's `HttpClient` and `curl --http2` send such requests. httptools does not parse their bodies, so uvicorn 0.59 passes
an empty body to the application and closes the connection. The tests are in test_upgrade.py.
"""

import asyncio

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _UpgradeCapturingParser(HttpRequestParser):
    unparsed_data: memoryview | None = None
    """The bytes after the headers of an upgrade request, at which parsing stopped."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        # As in uvicorn's own parser: data after `Connection: close` must not fail the request before it.
        self.set_dangerous_leniencies(lenient_data_after_close=True)

    def feed_data(self, data: bytes | bytearray | memoryview) -> None:  # type: ignore[override]
        try:
            super().feed_data(data)
        except HttpParserUpgrade as upgrade:
            if self.get_method() == b"CONNECT":
                raise
            self.unparsed_data = memoryview(data)[upgrade.args[0] :]


class NoUpgradeProtocol(HttpToolsProtocol):
    """Parses an upgrade request a second time without its `Upgrade` header, so that httptools parses its body.

    RFC 9110, section 7.8, lets a server ignore that header.
    """

    parser: _UpgradeCapturingParser

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _UpgradeCapturingParser(self)

    def _should_upgrade(self) -> bool:
        """Return True for an upgrade request, so that uvicorn does not pass its first parse to the application."""
        return self.parser.get_method() != b"CONNECT"

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        while self.parser is not None and (unparsed_data := self.parser.unparsed_data) is not None:
            request_headers = self._encode_headers_without_upgrade()
            # The previous parser may have parsed `Connection: close`, after which it discards its input.
            self.parser = _UpgradeCapturingParser(self)
            super().data_received(request_headers)
            if not self.transport.is_closing():
                super().data_received(unparsed_data)

    def _encode_headers_without_upgrade(self) -> bytes:
        request_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        header_lines = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        return b"\r\n".join([request_line, *header_lines, b"", b""])
