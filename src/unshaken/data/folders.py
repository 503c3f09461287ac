"""List the pictures in a folder of class folders, skipping system files and our own output."""

import os
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from unshaken.data.labels import tidy
from unshaken.data.listing import PICTURE, Listing
from unshaken.data.split_names import SPLITS, split_named
from unshaken.data.tables import list_table
from unshaken.errors import InputError, listing

IGNORED = {"__macosx", "@eadir", "$recycle.bin", "__pycache__"}
BARE_SIDE_FILES = {"icon\r", "license", "licence", "readme"}
# Whatever has another suffix must open as a picture, so that none is left out unnoticed.
SIDE_FILES = {
    *(".db", ".ini", ".lnk", ".url", ".xmp", ".aae", ".identifier", ".cache", ".log"),
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".xlsx"),
    *(".py", ".ipynb", ".sh", ".html", ".zip", ".tar", ".gz"),
    *(".tex", ".onnx", ".pt2", ".safetensors", ".pt", ".pth", ".unfinished"),
}
ATTEMPTS = "attempts.csv"
# A folder with one of these is the output of `train`, `eval` or `attack`, and never data.
OUR_FILES = (
    ("config.yaml", "run.json"),
    ("request.safetensors",),
    ("gallery.safetensors",),
    (ATTEMPTS,),
)

TABLES = (".csv", ".tsv", ".txt")
UNLABELLED = {"images", "image", "imgs", "img", "unknown", "unlabeled", "unlabelled"}


def list_folder(root: Path) -> Listing:
    found, splits = Listing(from_folders=True), _split_folders(root)
    if splits:
        others = [entry for entry in _visible(root) if Path(entry) not in splits.values()]
        if strays := [e.name for e in others if e.is_dir() and any(pictures_in(e.path))]:
            raise InputError(
                f"Beside its splits, {root} has pictures in {listing(strays)}. Move them into "
                "train, val or test, or out of the folder."
            )
    for split, folder in (splits or {"all": root}).items():
        listed = _listed_classes(folder)
        if not listed and split == "test" and "val" in splits and _has_no_classes(folder):
            continue  # a competition keeps these labels to itself
        classes = listed or _classes(folder)
        found.from_folders &= not (listed and not splits)
        found.classes |= classes.keys()
        if pairs := [(path, name) for name, paths in classes.items() for path in paths]:
            found.splits[split] = pairs
    if not found.splits:
        raise InputError(f"{root} holds no pictures. Put them into one folder per class.")
    if not splits and root.name.casefold() in SPLITS:  # one split of several, named on its own
        for sibling in _split_folders(root.parent).values():
            folders = (entry for entry in _visible(sibling) if entry.is_dir())
            theirs = {tidy(e.name) for e in folders if any(pictures_in(e.path))}
            if theirs & found.classes:  # and not, say, one folder of unlabelled pictures
                found.classes |= theirs
    return found


def holds_pictures(folder: str) -> bool:
    """Check the first 100 files for a picture's suffix."""
    return Path(folder).is_dir() and any(map(PICTURE.search, islice(pictures_in(folder), 100)))


def pictures_in(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of possible pictures at any depth, in the order of their names."""
    if (real := os.path.realpath(folder)) in above:  # a link that leads back up
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from pictures_in(entry.path, (*above, real))
        elif _may_be_picture(entry):
            yield entry.path


def _split_folders(root: Path) -> dict[str, Path]:
    every = [entry for entry in _visible(root) if entry.is_dir()]
    folders = [entry for entry in every if entry.name.casefold() in SPLITS]
    # Names like seg_train count only if every folder has one: a class may be called test_tube.
    others = [e for e in every if e not in folders and any(pictures_in(e.path))]
    if len(folders + others) > 1 and all(split_named(entry.name) for entry in others):
        folders += others
    # A class may be called "train" too. Its folder then holds pictures, not more folders.
    if not any(inner.is_dir() for folder in folders for inner in _visible(folder.path)):
        return {}
    splits = {str(split_named(folder.name)): Path(folder) for folder in folders}
    if len(splits) < len(folders):
        names = listing(folder.name for folder in folders)
        raise InputError(f"Two of {names} in {root} name the same split. Keep only one.")
    return splits


def _has_no_classes(folder: Path) -> bool:
    names = {entry.name.casefold() for entry in _visible(folder) if entry.is_dir()}
    return len(names) == 1 and names <= UNLABELLED


def _listed_classes(folder: Path) -> dict[str, list[str]]:
    """Pictures that lie in no class folders may have a list of their labels beside them."""
    entries, classes = _visible(folder), dict[str, list[str]]()
    if not _has_no_classes(folder) and any(entry.is_dir() for entry in entries):
        return classes
    lists, refusals = {}, []
    for entry in entries:
        if entry.name.casefold().endswith(TABLES) and entry.name != ATTEMPTS and _lists(entry):
            try:
                lists[entry.name] = list_table(Path(entry))
            except InputError as error:
                refusals.append(error)
    if refusals and not lists:
        raise refusals[0]
    if len(lists) > 1 or any(len(each.splits) > 1 for each in lists.values()):
        raise InputError(f"{folder} is labelled by {listing(lists)}. Give one list as the data.")
    for found in lists.values():
        for path, name in chain(*found.splits.values()):
            classes.setdefault(name, []).append(path)
    return classes


def _lists(entry: os.DirEntry[str]) -> bool:
    """Return whether a text file names pictures, which a licence or a readme does not."""
    with Path(entry).open(errors="replace") as file:
        return any(map(PICTURE.search, re.split(r"[\s,;|\"]", file.read(2**12))))


def _classes(folder: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    entries = _visible(folder)
    if _has_no_classes(folder):  # the classes may lie one folder further down
        inner = _visible(next(entry for entry in entries if entry.is_dir()).path)
        entries = inner if sum(entry.is_dir() for entry in inner) > 1 else entries
    if not any(entry.is_dir() for entry in entries):  # `attack` may have written a class each
        entries += [e for e in _entries(folder) if Path(e, ATTEMPTS).is_file()]
    for entry in entries:
        if entry.is_dir():
            if paths := list(pictures_in(entry.path)):
                classes.setdefault(tidy(entry.name), []).extend(paths)
        elif _may_be_picture(entry):
            raise InputError(
                f"{entry.path} is in no class folder, so it has no label. Put the pictures into "
                "one folder per class, or list them with their labels in a CSV file."
            )
    return classes


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    return [entry for entry in _entries(folder) if not _is_our_output(entry)]


def _is_our_output(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and any(
        all(Path(entry, name).is_file() for name in names) for names in OUR_FILES
    )


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [e for e in entries if e.name[0] != "." and e.name.casefold() not in IGNORED]
    except OSError as error:
        raise InputError(f"Cannot list {folder} ({error.strerror}).") from None
    return sorted(kept, key=lambda entry: tidy(entry.name))


def _may_be_picture(entry: os.DirEntry[str]) -> bool:
    name = entry.name.casefold()
    return name not in BARE_SIDE_FILES and name[name.rfind(".") :] not in SIDE_FILES
