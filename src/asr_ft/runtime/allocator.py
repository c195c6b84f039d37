"""Tune the C allocator. This affects the entire process, so only entry points call it."""

import ctypes
import platform

# The parameter numbers of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_RETAINED_BYTES = 1 << 30
MIN_MMAP_BYTES = 1 << 25


def configure_malloc() -> None:
    """Make glibc reuse freed memory. By default it unmaps tensors, and page faults take 20% of a CPU training step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, MIN_MMAP_BYTES)
