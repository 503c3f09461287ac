"""Turn whatever was passed as `data` into a `Source`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from unshaken.data.arrays import from_arrays
from unshaken.data.cifar_batches import batch_splits, is_binary_batch
from unshaken.data.datasets import (
    from_dataset,
    has_items,
    lacks_labels,
    picture_resize,
    refuse_randomness,
)
from unshaken.data.folders import TABLES, holds_pictures, list_folder, pictures_in
from unshaken.data.headings import key_for
from unshaken.data.idx import idx_splits, is_idx
from unshaken.data.images import Images
from unshaken.data.listing import PICTURE
from unshaken.data.named import NAMED_DATA, open_named
from unshaken.data.npz import npz_splits
from unshaken.data.parquet import Shards, shards_by_split
from unshaken.data.pixel_tables import holds_pixels, pixel_splits
from unshaken.data.source import Source
from unshaken.data.split_names import split_named
from unshaken.data.tables import list_table
from unshaken.errors import InputError, listing, unknown
from unshaken.file_kinds import Kind, kind_of

ILLUSTRATIONS = 3  # pictures, as in the readme of a set that is stored in another form
USUAL_ADVICE = "Data may be a folder, or a CSV, .npz, Parquet, IDX or CIFAR batch file."
ADVICE = {
    Kind.NPY: "Save the images and the labels together, with numpy.savez(file, x=..., y=...).",
    Kind.SPREADSHEET: 'Save it as "CSV UTF-8".',
    Kind.PICTURE: "Give a folder with a folder of pictures for each class, or use predict.",
    Kind.MATLAB: "For SVHN, write svhn:FOLDER. Save other images as an .npz file.",
}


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
    if isinstance(data, Mapping):
        return _open_mapping(data)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], Mapping):
        return Source.of_arrays({"all": partial(from_arrays, *data)}, None)
    if has_items(data):
        return _of_rows({"all": data}, None)
    raise InputError(
        "data must be (images, labels), a Dataset, a DataLoader, a folder, a file or a name, "
        f"not {type(data).__name__}."
    )


def _open_mapping(data: Mapping[Any, Any]) -> Source:
    """A dict has a data set for each split, or the images and the labels."""
    if (images := key_for("image", data)) and (labels := key_for("label", data)):
        return open_data((data[images], data[labels]))
    splits = {split_named(str(name)) or "": rows for name, rows in data.items()}
    if (
        not data
        or "" in splits
        or len(splits) < len(data)
        or not all(map(has_items, data.values()))
    ):
        raise InputError(
            f"data is a dict of {listing(map(str, data)) or 'nothing'}. It must have a data set "
            "for each of train, val and test, or an image and a label array."
        )
    if all(isinstance(rows, tuple) and len(rows) == 2 for rows in splits.values()):
        return Source.of_arrays({k: partial(from_arrays, *v) for k, v in splits.items()}, None)
    return _of_rows(splits, None)


def _of_rows(splits: Mapping[str, Any], name: str | None) -> Source:
    if splits.keys() >= {"val", "test"} and lacks_labels(splits["test"]):
        splits = {split: rows for split, rows in splits.items() if split != "test"}
    first = splits.get("train", next(iter(splits.values())))
    stored = isinstance(first, Shards) or isinstance(getattr(first, "features", None), Mapping)
    return Source(
        {split: partial(from_dataset, rows) for split, rows in splits.items()},
        name,
        own_resize=picture_resize(first) if stored else None,
        check_for_training=partial(refuse_randomness, first),
        numbered=True,
    )


def _open_path(path: Path, given: str) -> Source:
    if path.is_dir() and given:
        return _open_folder(path.resolve())
    if path.is_file():
        return _open_file(path)
    if path.suffix or "/" in given or len(path.parts) > 1:
        raise InputError(f"The data {path} does not exist. Check its path.")
    raise unknown("data", given, [*NAMED_DATA, "FOLDER", "FILE.csv", "FILE.npz"])


def _open_folder(folder: Path) -> Source:
    name = str(folder)
    if sum(bool(PICTURE.search(path)) for path in islice(pictures_in(name), 100)) <= ILLUSTRATIONS:
        inner = [each for each in folder.iterdir() if each.is_dir() and each.name[0] != "."]
        for place in folder, *inner[: len(inner) == 1]:  # an archive may unpack into a folder
            if splits := idx_splits(place) or batch_splits(place) or _pixel_files(place):
                return replace(Source.of_arrays(splits, name), numbered=True)
        if shards := shards_by_split(folder):
            return _of_shards(shards, name)
    return Source.of_files(list_folder(folder), name)


def _of_shards(files: Mapping[str, list[Path]], name: str) -> Source:
    splits = {split: Shards(each) for split, each in files.items()}
    return _of_rows(splits["all"].by_split() if splits.keys() == {"all"} else splits, name)


def _pixel_files(folder: Path) -> dict[str, Callable[[], Images]]:
    """A folder may have a table of pixels for each split."""
    files = [(split_named(file.stem), file) for file in sorted(folder.glob("*.csv"))]
    named = [(split, file) for split, file in files if split and holds_pixels(file)]
    if len(dict(named)) < len(named):
        raise InputError(f"{folder} has several tables for one split. Name one of them.")
    return {split: partial(_whole_table, file) for split, file in named}


def _whole_table(file: Path) -> Images:
    return Source.of_arrays(pixel_splits(file), None).testing()


def _open_file(path: Path) -> Source:
    # The files beside a list or a batch belong to it, so a link to it is not followed.
    name, kind = str(path.absolute()), kind_of(path)
    if is_binary_batch(path) or kind == Kind.PICKLE:
        return replace(Source.of_arrays(batch_splits(path), name), numbered=True)
    if is_idx(path):
        return Source.of_arrays(idx_splits(path), name)
    if kind in (Kind.PARQUET, Kind.ARROW):
        return _of_shards({"all": [path]}, name)
    if kind == Kind.NPZ or (kind == Kind.CUT_OFF and path.suffix == ".npz"):
        return Source.of_arrays(npz_splits(path), str(path.resolve()))
    if path.suffix.lower() in TABLES and kind in (Kind.TEXT, Kind.UNKNOWN, Kind.CUT_OFF):
        if holds_pixels(path):
            return Source.of_arrays(pixel_splits(path), name)
        return Source.of_files(list_table(path.absolute()), name)
    raise InputError(f"{path} is {kind}. {ADVICE.get(kind, USUAL_ADVICE)}")
