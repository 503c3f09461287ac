"""Read Parquet and Arrow files of images, as Hugging Face stores its data sets."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from unshaken.data.headings import key_for
from unshaken.data.split_column import row_splits
from unshaken.data.split_names import split_named
from unshaken.errors import InputError, damaged, listing, require

SUFFIXES = (".parquet", ".arrow")
ROWS_AT_ONCE = 64
SHARD = re.compile(r"^part-.*|[-_]?\d+(-of-\d+)?(-\w+)?$")


def shards_by_split(path: Path) -> dict[str, list[Path]]:
    """A shard's split is named by its file, or else by the nearest folder below `path`."""
    if path.is_file():
        return {"all": [path]}
    found: dict[str, list[Path]] = {}
    sets: dict[str, set[tuple[str, ...]]] = {}
    for file in _shards(path):
        parts = (*file.relative_to(path).parts[:-1], SHARD.sub("", file.stem))
        split = next(filter(None, map(split_named, reversed(parts))), "all")
        found.setdefault(split, []).append(file)
        sets.setdefault(split, set()).add(parts)
    if rivals := next((each for each in sets.values() if len(each) > 1), None):
        names = listing(sorted("/".join(parts) for parts in rivals))
        raise InputError(
            f"{path} holds several sets of images: {names}. Name one's folder or file."
        )
    return found


def _shards(folder: Path) -> list[Path]:
    places = (f"{'*/' * depth}*{suffix}" for depth in range(3) for suffix in SUFFIXES)
    files = (file for pattern in places for file in folder.glob(pattern))
    hidden = (".", "cache-")  # the library keeps the results of `map` beside a set
    return sorted(
        file
        for file in files
        if not any(part.startswith(hidden) for part in file.relative_to(folder).parts)
    )


class Shards:
    """The rows of some files, as dicts. Only a few are in memory at a time."""

    def __init__(self, files: list[Path], kept: Sequence[bool] | None = None) -> None:
        require("pyarrow", "parquet")
        self.files, self._kept = files, kept

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rows = (row for batch in self._batches() for row in batch.to_pylist())
        return rows if self._kept is None else compress(rows, self._kept)

    def by_split(self) -> dict[str, "Shards"]:
        """Follow a column that names each row's split, if there is one."""
        batch = next(self._batches(), None)
        if batch is None or (column := key_for("split", batch.schema.names)) is None:
            return {"all": self}
        cells = (cell for batch in self._batches() for cell in batch[column].to_pylist())
        rows = [(number, [str(cell)]) for number, cell in enumerate(cells, 1)]
        splits = row_splits({"split": 0}, [column], rows, self.files[0])
        return {name: Shards(self.files, [s == name for s in splits]) for name in {*splits}}

    @property
    def class_names(self) -> list[str] | None:
        if (batch := next(self._batches(), None)) is None:
            return None
        schema = batch.schema
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        label = key_for("label", schema.names)
        return (info.get("features") or {}).get(label, {}).get("names")

    def _batches(self) -> Iterator[Any]:
        import pyarrow
        from pyarrow import ipc, parquet

        for file in self.files:
            try:
                with pyarrow.OSFile(str(file)) as source:
                    start, _ = source.read(4), source.seek(0)
                    if start == b"PAR1":
                        table = parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
                        yield from table.iter_batches(ROWS_AT_ONCE, use_threads=False)
                    elif start == b"ARRO":
                        reader = ipc.open_file(source)
                        yield from map(reader.get_batch, range(reader.num_record_batches))
                    else:
                        yield from ipc.open_stream(source)
            except (pyarrow.ArrowException, OSError) as error:
                raise damaged(file, error) from None
