"""Turn whatever was passed as `data` into a `Source`."""

from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from unshaken.data.arrays import from_arrays
from unshaken.data.datasets import from_dataset, refuse_randomness
from unshaken.data.folders import holds_pictures, list_folder
from unshaken.data.named import NAMED_DATA, open_named
from unshaken.data.npz import npz_splits
from unshaken.data.source import Source
from unshaken.data.tables import list_table
from unshaken.errors import InputError, unknown


def open_data(data: Any) -> Source:
    if isinstance(data, Source):
        return data
    if isinstance(data, str) and data.partition(":")[0] in NAMED_DATA:
        name, _, folder = data.partition(":")
        if data in NAMED_DATA and data != "sample" and holds_pictures(data):
            raise InputError(
                f"{data} is a named set, and also a folder here. Write ./{data} for the folder, "
                f"or {data}:FOLDER for the set."
            )
        return open_named(name, Path(folder).expanduser().resolve() if folder else None)
    if isinstance(data, str | PathLike):
        return _open_path(Path(data).expanduser(), fspath(data))
    if isinstance(data, Dataset | DataLoader):
        check = partial(refuse_randomness, data)
        return Source({"all": partial(from_dataset, data)}, check_for_training=check, numbered=True)
    if isinstance(data, tuple | list) and len(data) == 2:
        return Source.of_arrays({"all": partial(from_arrays, *data)}, None)
    raise InputError(
        "data must be (images, labels), a Dataset, a DataLoader, a folder, a file or a name, "
        f"not {type(data).__name__}."
    )


def _open_path(path: Path, given: str) -> Source:
    name = str(path.resolve())
    if path.is_dir() and given:
        return Source.of_files(list_folder(Path(name)), name)
    if path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return Source.of_files(list_table(path.absolute()), str(path.absolute()))
    if path.is_file():
        return Source.of_arrays(npz_splits(path), name)
    if path.suffix or "/" in given or len(path.parts) > 1:
        raise InputError(f"The data {path} does not exist. Check its path.")
    raise unknown("data", given, [*NAMED_DATA, "FOLDER", "FILE.csv", "FILE.npz"])
