"""Read the splits of an .npz file, a block at a time."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from unshaken.data.arrays import blocks_of, from_blocks
from unshaken.data.headings import key_for
from unshaken.data.images import Images
from unshaken.data.split_names import SPLITS
from unshaken.errors import InputError

UNNAMED = {"arr_0": "x", "arr_1": "y"}  # as numpy.savez(file, images, labels) calls them


def npz_splits(path: Path) -> dict[str, Callable[[], Images]]:
    with _errors_with_path(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    by_split: dict[str, dict[str, str]] = {}
    for key in keys:
        words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", key)
        split = next((SPLITS[word.lower()] for word in words if word.lower() in SPLITS), "all")
        rest = "".join(word for word in words if word.lower() not in SPLITS)
        by_split.setdefault(split, {})[UNNAMED.get(key, rest)] = key
    found = {split: pair for split, named in by_split.items() if (pair := _pair(named))}
    if not found or any(by_split[split].keys() & {"x", "y"} for split in by_split.keys() - found):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}. Save it with x_train, y_train, x_test "
            "and y_test, with x and y, or with image and label."
        )
    return {split: partial(_read, path, *pair) for split, pair in found.items()}


def _pair(named: dict[str, str]) -> tuple[str, str] | None:
    images = key_for("image", named)
    labels = "y" if images == "x" and "y" in named else key_for("label", named)
    return (named[images], named[labels]) if images and labels else None


def _read(path: Path, images: str, labels: str) -> Images:
    with _errors_with_path(path), np.load(path) as arrays:
        return from_blocks(_blocks(arrays, images), [np.atleast_1d(arrays[labels])])


def _blocks(arrays: np.lib.npyio.NpzFile, key: str) -> Iterator[np.ndarray]:
    assert arrays.zip is not None
    with arrays.zip.open(f"{key}.npy") as member:
        npy.read_magic(member)
        shape, by_column, dtype = npy.read_array_header_1_0(member)
        if by_column or dtype.hasobject or len(shape) < 3:  # not a run of whole images
            yield arrays[key]
            return
        yield from blocks_of(member, shape[1:], dtype)


@contextmanager
def _errors_with_path(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole .npz file of numeric arrays ({error}). "
            "Save it again with numpy.savez."
        ) from None
