"""Spawns a worker process, and exchanges messages with it from the API process."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from deformserve.service.messages import FRAME_HEADER, FromWorker, ToWorker, decode_from_worker, encode_to_worker

_SOCKET_BUFFER_BYTES = 4 << 20
_EXIT_TIMEOUT_SECONDS = 10
_REAP_INTERVAL_SECONDS = 0.01


class WorkerProcess:
    """A worker subprocess and the socket connected to it."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid, self._process, self._reader, self._writer = process.pid, process, reader, writer
        self._send_buffer: list[bytes] = []

    @property
    def exit_description(self) -> str:
        """The exit status or terminating signal as a phrase. Valid once the process has exited."""
        return_code = self._process.returncode or 0
        if return_code < 0:
            return f"was terminated by signal {-return_code} ({signal.strsignal(-return_code)})"
        return f"exited with status {return_code}"

    def send(self, message: ToWorker) -> None:
        """Send `message` without backpressure: in-flight jobs are bounded, and already count against `queue_mb`."""
        # The messages of one event loop iteration share a system call, and wake the worker once.
        if not self._send_buffer:
            asyncio.get_running_loop().call_soon(self._flush_buffer)
        self._send_buffer += encode_to_worker(message)

    def _flush_buffer(self) -> None:
        buffers, self._send_buffer = self._send_buffer, []
        if not self._writer.is_closing():
            self._writer.writelines(buffers)

    async def receive(self) -> list[FromWorker]:
        """Return the next messages, or an empty list once the worker has exited or the connection is aborted."""
        try:
            (body_size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
            messages: list[FromWorker] = decode_from_worker(await self._reader.readexactly(body_size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return []
        return messages

    def abort_connection(self) -> None:
        """Close the socket and discard unsent messages."""
        self._writer.transport.abort()


async def _reap_process_group(group_id: int) -> None:
    """Reap a dead worker's decode processes, which become children of this process if it is a container's PID 1."""
    with suppress(ChildProcessError):
        while True:
            if os.waitid(os.P_PGID, group_id, os.WEXITED | os.WNOHANG) is None:
                await asyncio.sleep(_REAP_INTERVAL_SECONDS)


@asynccontextmanager
async def spawn_worker(file_descriptors: Sequence[int]) -> AsyncIterator[WorkerProcess]:
    """Start a worker that inherits `file_descriptors`, and kill it when the context exits."""
    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            for endpoint in (parent_socket, child_socket):
                endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            # -P excludes the working directory from the import path.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "deformserve.service.worker", str(child_socket.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                # stdout is reserved for the command's results.
                stdout=sys.stderr.fileno(),
                pass_fds=[child_socket.fileno(), *file_descriptors],
                start_new_session=True,
                # OpenBLAS would start a busy-waiting thread for each core, and the worker's numpy code needs none.
                env={"OPENBLAS_NUM_THREADS": "1"} | dict(os.environ),
            )
        try:
            worker = WorkerProcess(process, *await asyncio.open_unix_connection(sock=parent_socket, limit=1 << 20))
            try:
                yield worker
            finally:
                worker.abort_connection()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            # A process that is blocked in a driver call may never exit, which must not prevent its replacement.
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_TIMEOUT_SECONDS):
                    await process.wait()
                    await _reap_process_group(process.pid)
