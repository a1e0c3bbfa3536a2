"""The API server process: an HTTP server over a `ModelEngine`."""

import asyncio
import gc
import logging
import math
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import FrameType

import uvicorn

from deformserve.models.errors import DeformserveError
from deformserve.service.allocator import configure_allocator
from deformserve.service.engine.engine import ModelEngine, open_engine
from deformserve.service.engine.placement import Placement
from deformserve.service.http.app import create_app
from deformserve.service.http.connections import HttpProtocol
from deformserve.service.observability.logs import BackgroundLogHandler
from deformserve.service.settings import MEGABYTE, Settings

logger = logging.getLogger(__name__)


def _create_listener(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.http_port
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DeformserveError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    # Connections inherit this. It closes one whose client stops reading, even if the kernel has all its data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(1e3 * settings.body_timeout, 2**31 - 1)))
    return listener


class _Server(uvicorn.Server):
    def __init__(self, engine: ModelEngine, settings: Settings, log: BackgroundLogHandler) -> None:
        config = uvicorn.Config(
            create_app(engine, settings, log),
            http=partial(HttpProtocol, settings.body_timeout),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.idle_timeout,
            # Behind a layer-4 load balancer, a new replica receives requests only when clients reconnect.
            limit_connection_max_age=60,
            timeout_graceful_shutdown=math.ceil(settings.body_timeout + settings.request_timeout),
        )
        super().__init__(config)
        self._engine, self._drain_delay = engine, settings.drain_delay
        self._had_terminal = sys.stderr.isatty()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop. After SIGTERM, first serve for `drain_delay` seconds, until load balancers see that it is not ready."""
        if sig == signal.SIGTERM and self._engine.not_ready_reason is None:
            self.config.timeout_lame_duck = self._drain_delay
        self._engine.is_stopping = True
        super().handle_exit(sig, frame)

    def handle_hangup(self) -> None:
        """Reload the bundle, or stop if the SIGHUP means that the terminal has closed."""
        if self._had_terminal and not sys.stderr.isatty():
            self.handle_exit(signal.SIGINT, None)
        else:
            self._engine.request_reload()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._engine.is_stopping:
            logger.info("Stopping after the accepted requests complete")
        await super().shutdown(sockets)


async def serve(
    bundle_directory: Path, placements: Sequence[Placement], settings: Settings, log: BackgroundLogHandler
) -> None:
    """Serve until SIGINT or SIGTERM, and then complete the accepted requests.

    Requests that arrive before the workers are ready are queued.
    """
    # At the usual soft limit of 1,024, connections could use every descriptor, blocking health checks and restarts.
    _, max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    # Freed bodies would otherwise stay in the heap, outside `queue_mb`.
    configure_allocator(mmap_threshold=2 * MEGABYTE, trim_threshold=32 * MEGABYTE)
    with _create_listener(settings) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        async with open_engine(bundle_directory, placements, settings) as engine:
            server = _Server(engine, settings, log)

            def handle_workers_started(started: asyncio.Future[None]) -> None:
                if started.exception() is None:
                    logger.info("Ready on %s", url)
                else:
                    server.should_exit = server.force_exit = True

            engine.started.add_done_callback(handle_workers_started)
            # uvicorn raises the signal again after draining, and the default handler would not exit with status 0.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, server.handle_exit)
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, server.handle_hangup)
            gc.freeze()
            logger.info("Listening on %s while the workers start", url)
            await server.serve([listener])
            if engine.started.done():
                engine.started.result()
