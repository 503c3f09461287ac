"""List the pictures in a CSV file of paths and labels, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from unshaken.data.folders import PICTURE, SPLITS, Listing
from unshaken.data.labels import tidy
from unshaken.errors import InputError, listing

MAX_BYTES = 2**30
HEADINGS = {  # from the best name down, without case, spaces and underscores
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image"),
    "label": ("label", "labels", "class", "classname", "category", "target", "y"),
    "split": ("split", "subset", "set"),
}
BLANKS = {"", "nan", "na", "n/a", "#n/a", "null"}

Row = tuple[int, list[str]]


def list_table(file: Path) -> Listing:
    """Paths are read from the file's own folder."""
    rows = _rows(file)
    columns, body = _columns(rows, file)
    found, spellings, lines = Listing(), dict[str, str](), dict[str, tuple[int, str, str]]()
    for line, cells in body:
        place = f"{file}, line {line}"
        cell = {key: cells[at] if at < len(cells) else "" for key, at in columns.items()}
        if not cell["path"] or cell["label"].casefold() in BLANKS:
            lacking = f"label ({cell['label']!r})" if cell["path"] else "path"
            raise InputError(f"{place} has no {lacking}. Fill it in, or delete the line.")
        name = re.sub(r"^(\d+)[.,]0+$", r"\1", tidy(cell["label"]))
        rough = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
        if spellings.setdefault(rough, name) != name:
            raise InputError(
                f"{place} has the label {name!r}, and an earlier line "
                f"{spellings[rough]!r}. Spell each class in one way."
            )
        split = SPLITS.get(cell["split"].casefold()) if "split" in cell else "all"
        if split is None:
            raise InputError(
                f"{place}: the split must be train, val or test, not {cell['split']!r}."
            )
        path = _existing(file.parent, cell["path"], place)
        if lines.setdefault(path, (line, name, split))[0] == line:
            found.splits.setdefault(split, []).append((path, name))
        elif lines[path][1:] != (name, split):
            raise InputError(
                f"{place} lists the picture of line {lines[path][0]} again, with another label "
                "or split. Keep only one."
            )
    if not found.splits:
        raise InputError(f"{file} lists no pictures. Give each a line with its path and label.")
    found.classes = set(spellings.values())
    return found


def _rows(file: Path) -> list[Row]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**30} GiB.")
    try:
        text = file.read_text("utf-8-sig")
        # The separator is the one that parts the most lines, whatever title stands above them.
        separator = max("\t;,|", key=lambda each: _fit(text[: 2**16], each))
        return list(_split(text, separator, check=True))
    except UnicodeDecodeError:
        raise InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise InputError(f"{file} is not a valid CSV file ({error}).") from None


def _split(text: str, separator: str, check: bool = False) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if check and any(_swallows_lines(cell, separator) for cell in cells):
            raise csv.Error(f"a quote that is not closed runs on to line {reader.line_num}")
        if any(cells := [cell.strip() for cell in cells]):
            yield reader.line_num, cells


def _swallows_lines(cell: str, separator: str) -> bool:
    """A note may span lines, but not lines that list pictures."""
    later = (part for line in cell.split("\n")[1:] for part in line.split(separator))
    return any(PICTURE.search(part.strip(' "')) for part in later)


def _fit(text: str, separator: str) -> tuple[int, int]:
    rows = [cells for _, cells in _split(text, separator) if len(cells) > 1]
    return sum(any(map(PICTURE.search, cells)) for cells in rows), len(rows)


def _columns(rows: list[Row], file: Path) -> tuple[dict[str, int], list[Row]]:
    """Which column holds what, and the rows below the headings."""
    above: list[str] = []
    for position, (_, cells) in enumerate(rows):
        plain = [re.sub(r"[\s_-]", "", cell).casefold() for cell in cells]
        named = {key: [n for n in names if n in plain] for key, names in HEADINGS.items()}
        if named["path"] and named["label"]:
            if twice := [
                names[0] for names in named.values() if names and plain.count(names[0]) > 1
            ]:
                raise InputError(f"{file} has two columns called {twice[0]}. Keep only one.")
            columns = {key: plain.index(names[0]) for key, names in named.items() if names}
            return columns, _rectangular(rows[position + 1 :], cells, file)
        filled = [at for at, cell in enumerate(cells) if cell]
        if paths := [at for at in filled if _names_picture(file.parent, cells[at])]:
            if len(paths) == 1 and len(filled) == 2 and not any(map(_is_split, above)):
                columns = {"path": paths[0], "label": sum(filled) - paths[0]}
                return columns, _rectangular(rows[position:], cells, file)
            break
        above = cells
    seen = f" It has {listing(filter(None, above))}." if above else ""
    raise InputError(f"{file} needs a column called path and one called label.{seen}")


def _names_picture(folder: Path, cell: str) -> bool:
    return bool(PICTURE.search(cell)) or os.path.isfile(folder / cell)  # noqa: PTH113 (any length)


def _is_split(heading: str) -> bool:
    return heading.casefold() in HEADINGS["split"]


def _rectangular(body: list[Row], first: list[str], file: Path) -> list[Row]:
    for line, cells in body:
        if any(cells[len(first) :]):
            raise InputError(
                f"{file}, line {line} has more cells than the first. Put quotes around a value "
                "that holds the separator."
            )
    return body


def _existing(folder: Path, cell: str, place: str) -> str:
    path = folder / Path(cell.replace("\\", "/")).expanduser()
    for form in "NFC", "NFD":  # macOS stores accents apart from their letters
        if (spelt := Path(unicodedata.normalize(form, str(path)))).is_file():
            return str(spelt)
    if path.is_file():
        return str(path)
    raise InputError(
        f"{place} names {path}, which does not exist. Paths start at the CSV's folder."
    )
