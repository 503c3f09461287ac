"""Write files atomically, in formats that cannot hold code."""

import csv
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from unshaken.errors import InputError

LOCK = ".lock"
UNFINISHED = ".unfinished"
NOT_EMPTY = "already exists and is not empty."


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` only once it is complete."""
    temporary = path.with_name(path.name + UNFINISHED)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise _cannot_write(path, error) from None
    finally:
        temporary.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system offers that."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def append(path: Path, line: str) -> None:
    """Add a line. Readers ignore a last one that has no end, which a power cut can leave."""
    try:
        with path.open("ab") as file:
            file.write(line.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> OSError:
    return OSError(f"Cannot write {path} ({error.strerror or error}).")


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], columns: Iterable[str]) -> None:
    write(path, csv_text(rows, columns))


def csv_text(rows: Sequence[Mapping[str, object]], columns: Iterable[str]) -> str:
    names = list(columns)
    return csv_lines([dict(zip(names, names, strict=True)), *rows], names)


def csv_lines(rows: Sequence[Mapping[str, object]], columns: Iterable[str]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writerows({key: _escaped(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _escaped(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors to the CPU, contiguously, so that later training cannot change them."""
    layout = torch.contiguous_format
    return {k: v.detach().to("cpu", copy=True, memory_format=layout) for k, v in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    write(path, safetensors.torch.save(snapshot(tensors), metadata or None))


def write_tree(path: Path, tree: Mapping[str, Any]) -> None:
    """Save nested dicts and lists of tensors and plain values as one safetensors file."""
    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor
        return {"$tensor": key}

    outline = json.dumps(tree, default=set_aside)
    write_tensors(path, tensors, tree=outline)


def read_tree(path: Path) -> dict[str, Any]:
    with reading(path), safetensors.safe_open(path, "pt") as file:

        def put_back(node: dict[str, Any]) -> Any:
            return file.get_tensor(node["$tensor"]).clone() if "$tensor" in node else node

        return json.loads(file.metadata()["tree"], object_hook=put_back)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it.") from None


def contents(folder: Path) -> set[str]:
    """List a folder, without our lock file and the leftovers of interrupted writes."""
    names = (entry.name for entry in folder.iterdir()) if folder.is_dir() else ()
    return {name for name in names if name != LOCK and not name.endswith(UNFINISHED)}


@contextmanager
def claimed(
    folder: Path,
    objection: Callable[[set[str]], str | None] = lambda _: None,
    advice: str = "Choose another output folder.",
) -> Iterator[None]:
    """Create the folder, and keep other processes from writing to it.

    `objection` is given what a folder already holds, and says why it may not be used, if so.
    """

    def check() -> None:
        if (held := contents(folder)) and (reason := objection(held)):
            raise InputError(f"{folder} {reason} {advice}")

    check()  # first, so that a refusal leaves not even a lock behind
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is in use by another process. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot use {folder} as a folder ({error.strerror}). Choose another."
        ) from None
    try:
        check()
        yield
    finally:
        lock.release()
