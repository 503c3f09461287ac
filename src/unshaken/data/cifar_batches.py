"""Read the batch files of CIFAR-10 and CIFAR-100: pickled, without running code, or binary."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unshaken.data.arrays import blocks_of, colours_come_last, from_blocks
from unshaken.data.headings import key_for
from unshaken.data.images import Images
from unshaken.errors import InputError, damaged, listing
from unshaken.unpickling import as_array, load_pickle

FILES = {
    "train": re.compile(r"(data_batch_\d+|train)(\.bin)?"),
    "test": re.compile(r"(test_batch|test)(\.bin)?"),
}
SHAPE = (3, 32, 32)
SURVEYED = 100  # images, which decide the order of the colours in other pickles


def is_binary_batch(path: Path) -> bool:
    return path.suffix == ".bin" and any(name.fullmatch(path.name) for name in FILES.values())


def batch_splits(path: Path) -> dict[str, Callable[[], Images]]:
    """`path` is one batch, or the folder that the archive unpacks to."""
    if path.is_file():
        return {"all": partial(_read, [path])}
    files = sorted(file for file in path.iterdir() if file.is_file())
    found = {split: [f for f in files if name.fullmatch(f.name)] for split, name in FILES.items()}
    return {split: partial(_read, batches) for split, batches in found.items() if batches}


def _read(files: list[Path]) -> Images:
    labels: list[Any] = []

    def blocks() -> Iterator[Any]:
        for file in files:
            for pixels, classes in _binary(file) if is_binary_batch(file) else [_pickled(file)]:
                labels.append(classes)
                yield pixels

    images = from_blocks(blocks(), labels)
    names = _class_names(files[0].parent)
    return replace(images, class_names=names) if len(names) >= images.classes else images


def _binary(path: Path) -> Iterator[tuple[Any, Any]]:
    header = 1 if "batch" in path.name else 2  # CIFAR-100's records begin with the coarse label
    if path.stat().st_size % (length := header + math.prod(SHAPE)):
        raise InputError(f"{path} is cut off, or is no CIFAR batch. Copy or download it again.")
    with path.open("rb") as file:
        for block in blocks_of(file, (length,), np.uint8):
            yield torch.tensor(block[:, header:]).view(-1, *SHAPE), block[:, header - 1].copy()


def _pickled(path: Path) -> tuple[Any, Any]:
    batch = _entries(path)
    image_key, label_key = key_for("image", batch), key_for("label", batch)
    if image_key is None or label_key is None or (pixels := as_array(batch[image_key])) is None:
        raise InputError(
            f"{path} is a pickle that holds {listing(batch) or 'no dict'}. A batch must be a dict "
            "with an array called data, and labels."
        )
    labels = batch[label_key]
    if isinstance(labels, list):
        labels = [each if (number := as_array(each)) is None else number for each in labels]
    elif (labels := as_array(labels)) is None:
        raise InputError(f"The labels in {path} must be a list, or an array of numbers.")
    if pixels.ndim == 2 and 3 * (side := math.isqrt(pixels.shape[1] // 3)) ** 2 == pixels.shape[1]:
        if colours_come_last(pixels[:SURVEYED], side):
            return pixels.reshape(-1, side, side, 3), labels
        return torch.tensor(pixels).view(-1, 3, side, side), labels
    return pixels, labels


def _entries(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            saved = load_pickle(file)
    except MemoryError:
        raise
    except Exception as error:  # each kind of damage surfaces as another exception
        raise damaged(path, error) from None
    return {_text(key): value for key, value in saved.items()} if isinstance(saved, dict) else {}


def _class_names(folder: Path) -> tuple[str, ...]:
    for file in (folder / name for name in ("batches.meta", "meta")):
        if file.is_file():
            meta = _entries(file)
            return tuple(map(_text, meta.get("label_names") or meta.get("fine_label_names") or ()))
    for file in (folder / name for name in ("batches.meta.txt", "fine_label_names.txt")):
        if file.is_file():
            return tuple(file.read_text("utf-8").split())
    return ()


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
