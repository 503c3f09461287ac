"""Write checkpoints to a run's folder, without holding a GPU up."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from unshaken.methods.hooks import History
from unshaken.runs import RunFolder, RunInfo, files
from unshaken.runs.history import HistoryWriter
from unshaken.training.delivering import WeightsFile

SECONDS_BETWEEN_WRITES = 30  # on a GPU, where an epoch can be over sooner than a write


class Checkpoint(NamedTuple):
    history: History
    weights: dict[Path, WeightsFile]
    """The weights files that have changed."""
    info: RunInfo | None
    state: dict[str, Any]

    def copied_to(self, device: str | None) -> "Checkpoint":
        return tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), self)


class CheckpointWriter:
    """Writes at once, or keeps the latest checkpoint on its device until a write is due."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.history = folder, HistoryWriter(folder.path)
        self._thread, self._written_at = ThreadPoolExecutor(1), time.monotonic()
        self._writing: Future[None] | None = None
        self._kept: Checkpoint | None = None

    @torch.no_grad()
    def submit(self, checkpoint: Checkpoint, at_once: bool) -> None:
        if kept := self._kept:
            weights, info = kept.weights | checkpoint.weights, checkpoint.info or kept.info
            checkpoint = checkpoint._replace(weights=weights, info=info)
        if not at_once and time.monotonic() - self._written_at < SECONDS_BETWEEN_WRITES:
            self._kept = checkpoint.copied_to(None)
            return
        self.wait()
        self._kept, self._written_at = None, time.monotonic()
        if at_once:
            self._write(checkpoint)
        else:
            self._writing = self._thread.submit(self._write, checkpoint.copied_to("cpu"))

    def wait(self) -> None:
        """Let a write in the background end, and raise its error if it has one."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def flush(self) -> None:
        self.wait()
        if self._kept:
            self.submit(self._kept, at_once=True)

    def _write(self, checkpoint: Checkpoint) -> None:
        """The state goes last: until it is whole, a resumed run repeats the work since the last."""
        if checkpoint.history:
            self.history.write(checkpoint.history)
        for path, (tensors, metadata) in checkpoint.weights.items():
            files.write_tensors(path, tensors, **metadata)
        if checkpoint.info:
            self.folder.write_info(checkpoint.info)
        files.write_tree(self.folder.state, checkpoint.state)
