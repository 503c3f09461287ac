"""Find the other processes of a job that torchrun or `--devices` started."""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from unshaken.distributed.world import SINGLE_PROCESS, World, in_contact

# A process that dies closes its connections, which the others notice at once. These limits are
# for a machine that falls silent: during steps, and while another process does long work alone.
TIMEOUT, LONG_TIMEOUT = timedelta(minutes=10), timedelta(hours=6)
RENDEZVOUS_FILE = "UNSHAKEN_RENDEZVOUS"  # set by --devices, which needs no port


def join_world(distributed: bool | None = None) -> World:
    """Join the processes that torchrun started, unless the caller has its own process group."""
    if distributed is None:
        theirs = dist.is_available() and dist.is_initialized() and not _start.cache_info().currsize
        distributed = "RANK" in os.environ and "WORLD_SIZE" in os.environ and not theirs
    if not distributed:
        return SINGLE_PROCESS
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return SINGLE_PROCESS
        _start()
    return _world(dist.group.WORLD)


@cache
def _start() -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with in_contact():
        store: dist.Store
        if RENDEZVOUS_FILE in os.environ:
            store = dist.FileStore(os.environ[RENDEZVOUS_FILE], size)
        else:
            store, _, _ = next(dist.rendezvous("env://", rank, size))
        store = dist.PrefixStore(f"unshaken/{_this_attempt(store, rank, size)}", store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    atexit.register(_stop)


def _this_attempt(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a store prefix that is unique to this restart of the job.

    torchrun keeps its store over restarts, with the addresses of dead processes in it, and each
    node counts its own restarts. So each process asks the leader, under a fresh random token.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"unshaken/asks/{rank}", token)
        name = store.get(f"unshaken/answer/{token}").decode()
        store.add(f"unshaken/heard/{name}", 1)
        return name
    give_up = time.monotonic() + TIMEOUT.total_seconds()
    while store.add(f"unshaken/heard/{token}", 0) < size - 1:
        if time.monotonic() > give_up:
            raise RuntimeError("not all of them started")
        for question in (f"unshaken/asks/{other}" for other in range(1, size)):
            if store.check([question]):
                store.set(f"unshaken/answer/{store.get(question).decode()}", token)
        time.sleep(0.05)
    return token


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Start threads under SCHED_BATCH, so that they do not preempt others when they wake.

    With every core busy, gloo's would push aside the thread whose lock they then spin on, which
    makes a small message take three times as long.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _stop() -> None:
    _world.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _close(world: World) -> None:
    """End the threads of the world's process groups while the interpreter still runs.

    A gloo thread takes the GIL to free the tensors of its last message, which aborts the process
    once the interpreter is shutting down. `destroy_process_group` does not wait for these threads.
    Only a group's destructor does, so no reference may remain, whoever still holds `world`.
    """
    for name, group in [*vars(world).items()]:
        if isinstance(group, dist.ProcessGroup):
            del vars(world)[name]
            with suppress(ValueError):  # the caller has destroyed every group
                dist.destroy_process_group(group)


@cache
def _world(_default_group: object) -> World:
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    with in_contact(), _batch_scheduling():
        step_group = dist.new_group(
            backend="cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=TIMEOUT
        )
        slow_group = dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)
    local = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    world = World(dist.get_rank(), dist.get_world_size(), *local, step_group, slow_group)
    atexit.register(_close, world)
    return world
