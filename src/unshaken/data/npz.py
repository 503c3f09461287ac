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

KEYS = [
    *((split, f"x_{split}", f"y_{split}") for split in ("train", "val", "test")),
    ("all", "image", "label"),  # as the published sets of generated images have them
    ("all", "x", "y"),
]


def npz_splits(path: Path) -> dict[str, Callable[[], Images]]:
    with _errors_with_path(path), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist()]
    found = {split: (x, y) for split, x, y in KEYS if x in keys and y in keys}
    halves = any((x in keys) != (y in keys) for _, x, y in KEYS if x.startswith("x"))
    if not found or halves:
        raise InputError(
            f"{path} holds {', '.join(keys) or 'nothing'}. Save it with x_train, y_train, x_test "
            "and y_test, with x and y, or with image and label."
        )
    return {split: partial(_read, path, *pair) for split, pair in found.items()}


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
