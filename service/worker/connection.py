"""A worker's end of its socket to the API process."""

import socket
import threading
from collections.abc import Iterator
from contextlib import suppress

from deformserve.service.messages import FromWorker, ToWorker, encode_from_worker, read_to_worker

# Small, so that most of an image is read directly into its own buffer, with the GIL released.
_READ_BUFFER_BYTES = 4096


class ApiConnection:
    """Sends and receives framed messages on a blocking socket."""

    def __init__(self, api_socket: socket.socket) -> None:
        self._socket, self._send_lock = api_socket, threading.Lock()

    def receive_messages(self) -> Iterator[ToWorker]:
        """Yield messages until the socket closes."""
        with (
            suppress(ConnectionError, EOFError),
            open(self._socket.fileno(), "rb", _READ_BUFFER_BYTES, closefd=False) as stream,
        ):
            while True:
                yield read_to_worker(stream)

    def send(self, *messages: FromWorker) -> None:
        """Send `messages` in one write, from any thread. They are discarded if the socket has closed."""
        frame = encode_from_worker(messages)
        with self._send_lock, suppress(ConnectionError):
            self._socket.sendall(frame)
