"""Stop glibc from returning each activation's memory to the kernel, only to fault it in again.

On a CPU, those page faults can cost as much as the arithmetic of a pass.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # parameter numbers of mallopt(3)
REUSING = {TRIM_THRESHOLD: 2**31 - 1, MMAP_MAX: 0}
# glibc cannot report its settings. These are where its own tuning ends up in a long-lived process.
ORDINARY = {TRIM_THRESHOLD: 64 * 2**20, MMAP_THRESHOLD: 32 * 2**20, MMAP_MAX: 65536}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for reuse during the block, and hand it back afterwards."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in REUSING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in ORDINARY.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
