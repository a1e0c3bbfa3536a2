"""Configures glibc's `malloc`."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_allocator(mmap_threshold: int, trim_threshold: int) -> None:
    """Fix two thresholds, in bytes, that glibc otherwise raises from 128 kB to at most 32 MB and 64 MB.

    Args:
        mmap_threshold: a larger buffer has its own mapping, so freeing it returns its memory to the kernel.
        trim_threshold: the free memory that a heap keeps, and can reuse with no page faults.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
    mallopt(_M_TRIM_THRESHOLD, trim_threshold)
