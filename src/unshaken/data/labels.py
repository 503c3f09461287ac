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


def read_labels(array: Any) -> tuple[Tensor, tuple[str, ...] | None]:
    """Read class numbers (as a row or a column), one-hot rows, or names."""
    if (words := _words(array)) is None:
        return _numbers(array), None
    return numbered(words, set(words))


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
    return replace(images, labels=table[images.labels], class_names=names)


def renumbered(images: Images, names: tuple[str, ...]) -> Images:
    """Relabel the images so that their classes are in the order of `names`."""
    return relabelled(images, {name: number for number, name in enumerate(names)}, names)


def numbered_like(images: Images, training: Images, numbered: bool) -> Images:
    """Relabel validation or test images with the class numbers of the training images."""
    if images.class_names is None or (numbered and training.class_names is None):
        return images
    names = training.class_names or tuple(map(str, range(int(training.labels.max()) + 1)))
    trained = set(used_names(training) or names)
    if new := [repr(name) for name in used_names(images) if name not in trained]:
        raise InputError(
            f"There are validation or test images of {listing(new)}, but no training images. "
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


def _numbers(array: Any) -> Tensor:
    labels = as_tensor(array, "labels").cpu()
    if labels.ndim == 2 and labels.shape[1] > 1 and _is_one_hot(labels):
        labels = labels.byte().argmax(1)
    elif labels.ndim == 0 or labels.shape[1:] == (1,):
        labels = labels.reshape(-1)
    if labels.ndim != 1:
        raise InputError(
            f"The labels have shape {tuple(labels.shape)}. Pass (images, labels), with one class "
            "number, name or one-hot row per image."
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


def _is_one_hot(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all())
