"""Convert labels of any form to class numbers and, where known, class names."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unshaken.data.images import Images
from unshaken.data.tensors import as_tensor
from unshaken.errors import InputError, listing

MAX_CLASSES = 100_000
SUM_TOLERANCE = 0.02  # probabilities are often saved in half precision, or with two decimals


def read_labels(array: Any) -> dict[str, Any]:
    """Read class numbers (as a row or a column), rows of probabilities, or names.

    The result has the fields of `Images` that describe them.
    """
    if (words := _words(array)) is not None:
        return dict(zip(("labels", "class_names"), numbered(words, set(words)), strict=True))
    values = as_tensor(array, "labels").cpu()
    if values.ndim != 2 or values.shape[1] < 2:
        return {"labels": _numbers(values)}
    rows = _probabilities(values)
    is_one_hot = ((rows == 0) | (rows == 1)).all()
    return {"labels": rows.argmax(1), "soft_labels": None if is_one_hot else rows}


def numbered(
    words: Sequence[str], classes: Collection[str], order: Sequence[str] | None = None
) -> tuple[Tensor, tuple[str, ...]]:
    """Classes go in the order of their names, as in torchvision, but "2" comes before "10"."""
    if len(classes) > MAX_CLASSES:
        raise InputError(f"There are {len(classes):,} classes, over the limit of {MAX_CLASSES:,}.")
    names = list(order or sorted(classes))
    if not order and all(name.isdecimal() for name in names):
        names.sort(key=int)
    number = {name: position for position, name in enumerate(names)}
    return torch.tensor([number[word] for word in words], dtype=torch.long), tuple(names)


def tidy(name: str) -> str:
    """Normalise a name's Unicode form, since macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def used_names(images: Images) -> list[str]:
    """Return the names of the classes that have an image."""
    names = images.class_names
    return [names[label] for label in images.labels.unique().tolist()] if names else []


def relabelled(images: Images, numbers: dict[str, int], names: tuple[str, ...] | None) -> Images:
    """Give each class its label from `numbers`, and make `names` the new class names."""
    table = torch.tensor([numbers.get(name, -1) for name in images.class_names or ()])
    if (soft := images.soft_labels) is not None:
        table = torch.nn.functional.pad(table, (0, soft.shape[1] - len(table)), value=-1)
        moved = soft.new_zeros(len(soft), int(table.max()) + 1)
        soft = moved.index_add_(1, table[table >= 0], soft[:, table >= 0])
    return replace(images, labels=table[images.labels], class_names=names, soft_labels=soft)


def renumbered(images: Images, names: tuple[str, ...]) -> Images:
    """Relabel the images so that their classes are in the order of `names`."""
    return relabelled(images, {name: number for number, name in enumerate(names)}, names)


def numbered_like(images: Images, training: Images, numbered: bool, what: str) -> Images:
    """Relabel other images with the class numbers of the training images."""
    if images.class_names is None or (numbered and training.class_names is None):
        return images
    names = training.class_names or tuple(map(str, range(int(training.labels.max()) + 1)))
    trained = set(used_names(training) or names)
    if new := [repr(name) for name in used_names(images) if name not in trained]:
        raise InputError(
            f"There are {what} images of {listing(new)}, but no training images. "
            "Spell each class alike in every split, and give it training images."
        )
    return relabelled(images, {name: n for n, name in enumerate(names)}, training.class_names)


def _words(array: Any) -> list[str] | None:
    if isinstance(array, Tensor):
        return None
    try:
        values = np.asarray(array)
    except (ValueError, TypeError):  # ragged, which is explained where numbers are read
        return None
    mixed = values.dtype.kind == "O" and any(isinstance(value, str) for value in values.flat)
    if not (mixed or values.dtype.kind in "UST") or values.shape[1:] not in ((), (1,)):
        return None
    return [_word(value, row) for row, value in enumerate(np.asarray(array, object).flat)]


def _word(value: object, row: int) -> str:
    word = value.decode() if isinstance(value, bytes) else value
    if not isinstance(word, str) or not word.strip():
        raise InputError(f"Label {value!r} (image {row}) is not a class name. Give it one.")
    return tidy(word)


def _probabilities(values: Tensor) -> Tensor:
    rows = values.float()
    bad = ~((rows >= 0).all(1) & ((rows.sum(1) - 1).abs() < SUM_TOLERANCE))
    if bad.any():
        raise InputError(
            f"The labels have shape {tuple(values.shape)}, but row {int(bad.nonzero()[0])} is not "
            "probabilities that add up to 1. Pass (images, labels), with one class number, name "
            "or such row per image."
        )
    return rows / rows.sum(1, keepdim=True)


def _numbers(labels: Tensor) -> Tensor:
    if labels.ndim == 0 or labels.shape[1:] == (1,):
        labels = labels.reshape(-1)
    if labels.ndim != 1:
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}. Pass (images, labels), with one class "
            "number, name or row of probabilities per image."
        )
    values = labels.double()
    bad = ~((values >= 0) & (values < MAX_CLASSES) & (values == values.round()))
    if bad.any():
        row = int(bad.nonzero()[0])
        raise InputError(
            f"Label {values[row]:g} (image {row}) is not a class number. "
            f"Use whole numbers from 0, below {MAX_CLASSES:,}."
        )
    return values.long()
