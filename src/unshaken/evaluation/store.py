"""The files of an evaluation's output folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unshaken.data.image_buffer import ImageBuffer
from unshaken.data.images import block_size
from unshaken.evaluation.result import Evaluation
from unshaken.runs import files

VERDICT = "evaluation.json"
GALLERY = "gallery.safetensors"


def save_verdict(result: Evaluation, folder: Path) -> None:
    files.write_tensors(folder / GALLERY, result.gallery)
    files.write_json(folder / VERDICT, result.to_dict())


class Store:
    """An output folder. It holds finished chunks during an evaluation, and the verdict after it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._progress = folder / "progress"
        self._request = folder / "request.safetensors"

    @contextmanager
    def evaluating(self, request: dict[str, Any], logits: Tensor) -> Iterator[None]:
        """Lock the folder for a new evaluation, or to resume an unfinished one of this request.

        `logits`, on a few images, tell apart models that differ only in their code.
        """
        with files.claimed(self.folder, partial(self._refusal, request, logits)):
            files.write_tree(self._request, {**request, "logits": logits})
            self._progress.mkdir(exist_ok=True)
            yield
            shutil.rmtree(self._progress)
            self._request.unlink()

    def chunk(self, rows: slice) -> Path:
        return self._progress / f"{rows.start}-{rows.stop}.safetensors"

    def save_examples(self, examples: ImageBuffer) -> None:
        size = block_size(examples.shape[1:])
        header = {"descr": examples[:0].numpy().dtype.str, "fortran_order": False}
        with files.replacing(self.folder / "adversarial.npy") as file:
            np.lib.format.write_array_header_1_0(file, header | {"shape": examples.shape})
            for start in range(0, len(examples), size):
                file.write(examples[start : start + size].numpy().data)

    def _refusal(self, request: dict[str, Any], logits: Tensor, contents: set[str]) -> str | None:
        if self._request.name not in contents:
            finished = "already holds a verdict, which is never overwritten."
            return finished if VERDICT in contents else files.NOT_EMPTY
        stored = files.read_tree(self._request)
        changed = [key for key in request if request[key] != stored.get(key)]
        if not changed and not _alike(logits.cpu(), stored["logits"]):
            changed = ["model"]
        if changed:
            return f"holds an unfinished evaluation with another {' and '.join(changed)}."
        return None


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True)
