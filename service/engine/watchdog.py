"""Detects a worker that hangs without exiting."""

import asyncio
import time

from deformserve.service.engine.scheduler import WorkerHandle
from deformserve.service.messages import Ping
from deformserve.service.settings import Settings

_MAX_MISSED_PINGS = 4


class Watchdog:
    """Pings one worker and monitors its progress."""

    def __init__(self, worker: WorkerHandle, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self.missed_ping_count = 0
        """Pings sent since the worker's last message. Unlike elapsed time, it ignores pauses of the API process."""

    async def wait_for_hang(self) -> str:
        """Wait until the worker exceeds `heartbeat_timeout` or `worker_timeout`, and return the reason."""
        worker = self._worker
        heartbeat_timeout, worker_timeout = self._settings.heartbeat_timeout, self._settings.worker_timeout
        while True:
            await asyncio.sleep(heartbeat_timeout / _MAX_MISSED_PINGS)
            if self.missed_ping_count >= _MAX_MISSED_PINGS:
                return f"sent no message within heartbeat_timeout ({heartbeat_timeout:g} s)"
            # The worker's socket thread replies to pings even while the model hangs.
            if worker.inflight_tasks and time.monotonic() - worker.last_progress_at > worker_timeout:
                return f"completed no job within worker_timeout ({worker_timeout:g} s)"
            self.missed_ping_count += 1
            worker.send(Ping())
