"""List the pictures in a CSV file of paths and labels, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from unshaken.data.folders import PICTURE, Listing
from unshaken.data.labels import tidy
from unshaken.data.split_names import split_named
from unshaken.errors import InputError, listing

MAX_BYTES = 2**30
HEADINGS = {  # from the best name down, without case, spaces and underscores
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagename", "image"),
    "label": ("label", "labels", "class", "classname", "category", "target", "y"),
    "split": ("split", "subset", "set", "partition"),
}
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
MOST_SPLIT_NAMES = 8  # a column with more values holds paths or notes
BLANKS = {"", "nan", "na", "n/a", "#n/a", "null"}

Row = tuple[int, list[str]]


def list_table(file: Path) -> Listing:
    """Read a CSV list of pictures. Its paths are relative to the file's own folder."""
    rows = _rows(file)
    columns, headings, body = _columns(rows, file)
    splits = _splits(columns, headings, body, file)
    found, spellings, lines = Listing(), dict[str, str](), dict[str, tuple[int, str, str]]()
    for (line, cells), split in zip(body, splits, strict=True):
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


def _splits(columns: dict[str, int], headings: list[str], body: list[Row], file: Path) -> list[str]:
    """Return each row's split. The column is recognised by its heading, or else by its values."""

    def column(at: int) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in body]

    found = {}
    if "split" in columns:
        found[headings[columns["split"]]] = column(columns["split"])
    else:
        for at, heading in enumerate(headings):
            if at not in columns.values() and (names := _as_splits(heading, column(at), file)):
                found[heading] = names
    readings = [_named_splits(names, heading, body, file) for heading, names in found.items()]
    if any(reading != readings[0] for reading in readings):
        raise InputError(
            f"In {file}, the columns {listing(found)} name different splits. "
            "Call the right one split."
        )
    return readings[0] if readings else ["all"] * len(body)


def _as_splits(heading: str, cells: list[str], file: Path) -> list[str] | None:
    """Read a column as split names, if it holds those or has flags under a heading like is_test."""
    values = set(cells)
    if not 1 < len(values) <= MOST_SPLIT_NAMES:
        return None
    if (marked := split_named(heading)) and all(value.casefold() in FLAGS for value in values):
        flags = [FLAGS[cell.casefold()] for cell in cells]
        if marked == "val" and 2 * sum(flags) > len(flags):
            raise InputError(
                f"In {file}, {heading} may mark validation images, or sound ones. Add a column "
                "called split, or rename this one."
            )
        return [marked if flag else "test" if marked == "train" else "train" for flag in flags]
    named = set(map(split_named, values)) - {None}
    return cells if len(named) > 1 or (named and named != {"train"}) else None


def _named_splits(names: list[str], heading: str, body: list[Row], file: Path) -> list[str]:
    splits = {}
    for name, (line, _) in zip(names, body, strict=True):
        if name not in splits:
            if (split := split_named(name)) is None:
                raise InputError(
                    f"{file}, line {line}: the split must be train, val or test, not {name!r}. "
                    f"Correct it, or remove the column {heading!r}."
                )
            splits[name] = split
    return [splits[name] for name in names]


def _rows(file: Path) -> list[Row]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**30} GiB.")
    try:
        text = file.read_text("utf-8-sig")
        # The separator is the one that parts the most lines, whatever title stands above them.
        separator = max("\t;,|", key=lambda each: _separator_score(text[: 2**16], each))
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
    """Detect an unclosed quote: a cell may span lines, but not lines that list pictures."""
    later = (part for line in cell.split("\n")[1:] for part in line.split(separator))
    return any(PICTURE.search(part.strip(' "')) for part in later)


def _separator_score(text: str, separator: str) -> tuple[int, int]:
    rows = [cells for _, cells in _split(text, separator) if len(cells) > 1]
    return sum(any(map(PICTURE.search, cells)) for cells in rows), len(rows)


def _columns(rows: list[Row], file: Path) -> tuple[dict[str, int], list[str], list[Row]]:
    """Return the position of each known column, the headings, and the rows below them."""
    above: list[str] = []
    for position, (_, cells) in enumerate(rows):
        plain = [re.sub(r"[\s_-]", "", cell).casefold() for cell in cells]
        named = {key: [n for n in names if n in plain] for key, names in HEADINGS.items()}
        if named["path"] and named["label"]:
            best = [names[0] for names in named.values() if names]
            if twice := [name for name in best if plain.count(name) > 1]:
                raise InputError(f"{file} has two columns called {twice[0]}. Keep only one.")
            columns = {key: plain.index(names[0]) for key, names in named.items() if names}
            return columns, cells, _rectangular(rows[position + 1 :], cells, file)
        filled = [at for at, cell in enumerate(cells) if cell]
        if paths := [at for at in filled if _names_picture(file.parent, cells[at])]:
            if len(paths) == 1 and len(filled) == 2 and not any(map(_is_split, above)):
                columns = {"path": paths[0], "label": sum(filled) - paths[0]}
                return columns, [], _rectangular(rows[position:], cells, file)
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
