"""Read the splits of an .npz file, a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from unshaken.data.arrays import from_blocks
from unshaken.data.images import Images, block_size
from unshaken.errors import InputError

SUFFIXES = {"train": "_train", "val": "_val", "test": "_test", "all": ""}


def npz_splits(path: Path) -> dict[str, Callable[[], Images]]:
    with _errors_with_path(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    found = {split: {f"x{end}", f"y{end}"} & set(keys) for split, end in SUFFIXES.items()}
    if not any(found.values()) or any(len(pair) == 1 for pair in found.values()):
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}. "
            "Save it with x_train, y_train, x_test and y_test, or with x and y."
        )
    return {split: partial(_read, path, SUFFIXES[split]) for split in found if found[split]}


def _read(path: Path, suffix: str) -> Images:
    with _errors_with_path(path), np.load(path) as arrays:
        return from_blocks(_blocks(arrays, f"x{suffix}"), [np.atleast_1d(arrays[f"y{suffix}"])])


def _blocks(arrays: np.lib.npyio.NpzFile, key: str) -> Iterator[np.ndarray]:
    assert arrays.zip is not None
    with arrays.zip.open(f"{key}.npy") as member:
        npy.read_magic(member)
        shape, by_column, dtype = npy.read_array_header_1_0(member)
        if by_column or dtype.hasobject or len(shape) < 3:  # not a run of whole images
            yield arrays[key]
            return
        while raw := member.read(block_size(shape[1:]) * math.prod(shape[1:]) * dtype.itemsize):
            yield np.frombuffer(raw, dtype).reshape(-1, *shape[1:])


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
