"""`--devices N`: this process becomes the leader, and starts the rest of its team."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from unshaken.errors import InputError
from unshaken.runtime.joining import RENDEZVOUS_FILE, join_team
from unshaken.runtime.team import LostContactError

MOST_PROCESSES = 64
GRACE_SECONDS = 10


@contextmanager
def launched(count: int | None, device: str, arguments: Sequence[str]) -> Iterator[None]:
    """Run the command `arguments` in `count` processes."""
    if count in (None, 1) or "WORLD_SIZE" in os.environ:
        yield
        return
    assert count is not None
    if ":" in device:
        raise InputError("With --devices, choose the GPUs with CUDA_VISIBLE_DEVICES, not --device.")
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    if not 1 <= count <= (gpus or MOST_PROCESSES):
        raise InputError(f"devices must be from 1 to {gpus or MOST_PROCESSES} here, not {count}.")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(_environment(count, Path(folder)))
        logs = [Path(folder, f"{rank}.log") for rank in range(1, count)]
        others = [_start(rank, log, arguments) for rank, log in enumerate(logs, 1)]
        try:
            _join_unless_one_ends(others)
            yield
            _wait(others)
        except LostContactError as error:
            _wait(others)
            raise LostContactError(f"{error}{_last_words(others, logs)}") from None
        finally:
            for process in others:
                process.kill()
                process.wait()


def _environment(count: int, folder: Path) -> dict[str, str]:
    shared = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {RENDEZVOUS_FILE: str(folder / "rendezvous"), "RANK": "0", "LOCAL_RANK": "0"}
    shared |= {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    # One machine needs no port that others can reach.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return shared | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def _start(rank: int, log: Path, arguments: Sequence[str]) -> subprocess.Popen[bytes]:
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "unshaken", *arguments],
            env=os.environ | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def _join_unless_one_ends(others: Sequence[subprocess.Popen[bytes]]) -> None:
    """Joining would wait for minutes on a process that has died before it got there."""
    joining = threading.Thread(target=join_team, daemon=True)
    joining.start()
    while joining.is_alive():
        joining.join(0.1)
        if any(process.poll() is not None for process in others):
            joining.join(1)
            if joining.is_alive():
                raise LostContactError("A process ended as it started.")


def _wait(others: Sequence[subprocess.Popen[bytes]]) -> None:
    with suppress(subprocess.TimeoutExpired):
        for process in others:
            process.wait(GRACE_SECONDS)


def _last_words(others: Sequence[subprocess.Popen[bytes]], logs: Sequence[Path]) -> str:
    words = ""
    for rank, (process, log) in enumerate(zip(others, logs, strict=True), 1):
        text = log.read_text(errors="replace").strip()[-2000:]
        if process.returncode and "Lost contact" not in text:
            words += f"\nProcess {rank} ended with code {process.returncode}. {text}".rstrip()
    return words
