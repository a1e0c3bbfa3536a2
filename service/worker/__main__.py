"""The entry point of a worker process. Its argument is the file descriptor of its socket to the API process."""

import logging
import os
import signal
import socket
import sys
import threading
from typing import NoReturn

from deformserve.service.allocator import configure_allocator
from deformserve.service.worker.connection import ApiConnection
from deformserve.service.worker.lifetime import exit_with_parent
from deformserve.service.worker.worker import Worker

logger = logging.getLogger("deformserve.worker")


def _exit_on_thread_exception(hook_args: threading.ExceptHookArgs) -> NoReturn:
    logger.error("The worker failed", exc_info=hook_args.exc_value)
    logging.shutdown()
    os._exit(1)


def main() -> None:
    """Run the worker until its socket closes, so that it never outlives the API process."""
    # A terminal or a process supervisor may signal all processes at once, and the API process must drain first.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    # A suspended or hung worker would never detect that its socket has closed.
    exit_with_parent(os.getppid())
    # With glibc's initial thresholds, the heap shrinks and grows for each image, at a page fault for every 4 kB.
    configure_allocator(mmap_threshold=32 << 20, trim_threshold=64 << 20)
    threading.excepthook = _exit_on_thread_exception
    worker = Worker(ApiConnection(socket.socket(fileno=int(sys.argv[1]))))
    worker.handle_messages()
    os._exit(0)


if __name__ == "__main__":
    main()
