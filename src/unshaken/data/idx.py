"""Read IDX files, in which MNIST and its relatives come."""

import gzip
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from unshaken.data.arrays import blocks_of, from_blocks
from unshaken.data.images import Images
from unshaken.data.split_names import split_named
from unshaken.errors import InputError, damaged, listing
from unshaken.file_kinds import SIGNATURES, Kind
from unshaken.parsing import MAX_SIDE

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d.*", re.I)


def is_idx(path: Path) -> bool:
    try:
        with _opened(path) as file:
            return bool(re.match(SIGNATURES[Kind.IDX], file.read(4)))
    except InputError:
        return False


def idx_splits(path: Path) -> dict[str, Callable[[], Images]]:
    """`path` is a folder of IDX files, or either file of a pair."""
    pairs: dict[str, dict[str, Path]] = {}
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        if (named := NAME.fullmatch(file.name)) and file.is_file() and file.name[0] != ".":
            pairs.setdefault(named[1], {}).setdefault(named[2].lower(), file)
    if path.is_file():
        if not (named := NAME.fullmatch(path.name)):
            raise InputError(
                f"{path} is an IDX file. Its name must show which file goes with it, as in "
                "t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte."
            )
        pairs = {"": pairs[named[1]] | {named[2].lower(): path}}
    splits = {_split(name): pair for name, pair in pairs.items()}
    if len(splits) < len(pairs):
        raise InputError(f"{path} holds several sets: {listing(pairs)}. Name one's file of images.")
    for pair in splits.values():
        if lacking := {"images", "labels"} - pair.keys():
            raise InputError(f"{min(pair.values())} has no IDX file of {min(lacking)} beside it.")
    return {split: partial(_read, **pair) for split, pair in splits.items()}


def _split(name: str) -> str:
    return split_named(name.replace("t10k", "test")) or "all"


def _read(images: Path, labels: Path) -> Images:
    # The extended sets have more numbers beside each label.
    classes = [block.reshape(len(block), -1)[:, 0] for block in _blocks(labels)]
    return from_blocks(_blocks(images), classes)


def _blocks(path: Path) -> Iterator[np.ndarray]:
    with _opened(path) as file:
        _, kind, rank = struct.unpack(">HBB", file.read(4))
        count, *shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        if max(shape, default=0) > MAX_SIDE:
            raise ValueError(f"it has a side of {max(shape):,}")
        for block in blocks_of(file, tuple(shape), TYPES[kind]):
            count -= len(block)
            yield block
        if count:
            raise ValueError("its length is not what its header says")


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw:
        file: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        try:
            yield file
        except (
            struct.error,
            zlib.error,
            gzip.BadGzipFile,
            EOFError,
            KeyError,
            ValueError,
        ) as error:
            raise damaged(path, error) from None
