"""Implement `--devices N`: this process becomes the leader, and PyTorch starts the others.

`elastic_launch` would add a TCP store on every interface, and kill a run that is still saving 30
seconds after a signal. So this uses the layer below it, `start_processes`.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from unshaken.distributed.joining import RENDEZVOUS_FILE, join_world
from unshaken.distributed.world import LostContactError
from unshaken.errors import InputError

if TYPE_CHECKING:
    from torch.distributed.elastic.multiprocessing import PContext

MOST_PROCESSES = 64
EXIT_SECONDS = 10  # for the others, once the leader has finished or lost contact
LOOPBACKS = ("lo", "lo0")
LEADER_PID = "UNSHAKEN_LEADER_PID"


@contextmanager
def launched(count: int | None, device: str, arguments: Sequence[str]) -> Iterator[None]:
    """Run the command `arguments` in `count` processes."""
    if leader := os.environ.pop(LEADER_PID, None):
        threading.Thread(target=_exit_after, args=[int(leader)], daemon=True).start()
    if count is None or count == 1 or "WORLD_SIZE" in os.environ:
        yield
        return
    if ":" in device:
        raise InputError("With --devices, choose the GPUs with CUDA_VISIBLE_DEVICES, not --device.")
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if not 1 <= count <= (gpus or MOST_PROCESSES):
        raise InputError(f"devices must be from 1 to {gpus or MOST_PROCESSES} here, not {count}.")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(_environment(count, folder))
        with ThreadPoolExecutor() as thread:  # on the main one, it would take over the signals
            others = thread.submit(_start, count, folder, arguments).result()
        try:
            _join_unless_one_ends(others)
            yield
            others.wait(EXIT_SECONDS, period=0.02)
        except LostContactError as error:
            raise LostContactError(f"{error}\n{_cause(others)}".rstrip()) from None
        finally:
            others.close(getattr(signal, "SIGKILL", signal.SIGTERM))  # Windows lacks it


def _environment(count: int, folder: str) -> dict[str, str]:
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {RENDEZVOUS_FILE: str(Path(folder, "rendezvous")), "RANK": "0", "LOCAL_RANK": "0"}
    shared |= {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    # One machine needs no port that others can reach.
    interfaces = (name for _, name in socket.if_nameindex() if name in LOOPBACKS)
    loopback = next(interfaces, None)  # Windows has no such name, and is left to PyTorch's choice
    return shared | {f"{each}_SOCKET_IFNAME": loopback for each in ("GLOO", "NCCL") if loopback}


def _start(count: int, folder: str, arguments: Sequence[str]) -> "PContext":
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

    envs = {
        rank - 1: {"RANK": str(rank), "LOCAL_RANK": str(rank), LEADER_PID: str(os.getpid())}
        for rank in range(1, count)
    }
    args = dict.fromkeys(envs, ("-P", "-m", "unshaken", *arguments))
    return start_processes(
        "unshaken", sys.executable, args, envs, DefaultLogsSpecs(folder, Std.ALL)
    )


def _exit_after(leader: int) -> None:
    """Exit once the leader dies. A process that is starting or working alone would not notice."""
    while os.getppid() == leader:
        time.sleep(1)
    os._exit(1)


def _join_unless_one_ends(others: "PContext") -> None:
    """Joining would wait for minutes on a process that has died before it got there."""
    joining = threading.Thread(target=join_world, daemon=True)
    joining.start()
    while joining.is_alive():
        ended = others.wait(0)
        joining.join(1 if ended else 0.1)
        if ended and joining.is_alive():
            raise LostContactError("A process ended as it started.")


def _cause(others: "PContext") -> str:
    """Describe the first failure that did not merely follow from another."""
    if result := others.wait(EXIT_SECONDS, period=0.02):
        for index, failure in result.failures.items():
            text = Path(result.stderrs[index]).read_text(errors="replace").strip()[-2000:]
            if "Lost contact" not in text:
                return f"Process {index + 1} ended with code {failure.exitcode}. {text}"
    return ""
