"""Ties the lifetime of a process to its parent's."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def exit_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when `parent_pid` exits, even if this process is suspended or hung."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have exited before the call.
    if os.getppid() != parent_pid:
        os._exit(1)
