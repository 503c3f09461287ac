"""Reuse freed memory under glibc, whose page faults cost up to a third of a pass on a CPU."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from unshaken.runtime.memory import host_memory

TRIM_THRESHOLD, MMAP_MAX = -1, -4  # parameter numbers of mallopt(3)
# The size from which glibc maps a block outside the heap moves between 128 KiB and 32 MiB.
LARGEST_BLOCK, SMALLEST_BLOCK, ALWAYS_MAPPED = 31 * 2**20, 124 * 2**10, 32 * 2**20
MOST_BLOCKS = 2048  # each costs a system call and a page fault
_reserved = threading.Lock()
_gaps: list[int] = []  # blocks that fill the heap's large gaps between calls, and hold no memory


def retune_allocator() -> None:
    """Stop glibc from returning freed memory. This is permanent, so only the CLI calls it."""
    if libc := _glibc():
        libc.mallopt(TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(MMAP_MAX, 0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory for reuse during the block, and hand it back afterwards.

    glibc would return each activation's memory to the kernel, only to fault it in again. Changing
    its thresholds would end their own tuning for good. But it serves any size from free space in
    the heap, and shrinks the heap only from the top. So one block high up keeps all below it.
    """
    libc = _glibc()
    if not libc or _address_space_is_limited() or not _reserved.acquire(blocking=False):
        yield
        return
    top = None
    try:
        while _gaps:
            libc.free(_gaps.pop())
        top = _extend_heap(libc, host_memory() / 4)
        yield
    finally:
        libc.free(top)
        libc.malloc_trim(0)
        # What outlives the call leaves gaps. The caller's large blocks would stay resident there.
        end = libc.sbrk(0)
        while block := _heap_block(libc, ALWAYS_MAPPED, end):
            _gaps.append(block)
        _reserved.release()


def _extend_heap(libc: ctypes.CDLL, wanted: float) -> int:
    """Grow the heap by free addresses, which cost nothing until used. Return the top block."""
    blocks = (ctypes.c_size_t * MOST_BLOCKS)()  # a growing list would come to lie between them
    size, count = LARGEST_BLOCK, 0
    while wanted > 0 and count < MOST_BLOCKS and size >= SMALLEST_BLOCK:
        if block := _heap_block(libc, size):
            blocks[count], count, wanted = block, count + 1, wanted - size
        else:
            size //= 2
    top = max(blocks)
    for block in blocks:
        if block != top:
            libc.free(block)
    return top


def _heap_block(libc: ctypes.CDLL, size: int, end: int | None = None) -> int | None:
    """Allocate a block, and keep it only if glibc puts it in the heap, below `end`."""
    block: int | None = libc.malloc(size)
    if block and block + size <= (end or libc.sbrk(0)):
        return block
    libc.free(libc.realloc(block, 1))  # freeing it at its full size would raise the thresholds
    return None


def _address_space_is_limited() -> bool:
    """Under such a limit unused addresses count, and threads and libraries may need them."""
    import resource  # which Windows lacks

    limits = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = address
    libc.malloc.argtypes = libc.sbrk.argtypes = [size]
    libc.realloc.argtypes, libc.free.argtypes = [address, size], [address]
    return libc
