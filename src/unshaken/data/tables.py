"""List the pictures in a CSV file of paths and labels, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unshaken.data.headings import HEADINGS, plain_heading
from unshaken.data.labels import tidy
from unshaken.data.listing import PICTURE, Listing
from unshaken.data.split_column import BLANKS, Row, row_splits, without_decimals
from unshaken.errors import InputError, listing

MAX_BYTES = 2**30
MOST_DEPTH = 3  # of the folder that holds the pictures, below the list's own


def list_table(file: Path) -> Listing:
    """Read a CSV list of pictures. Its paths are relative to the file's own folder."""
    rows = _rows(file)
    columns, headings, body = _columns(rows, file)
    # Pictures come first, so that a line of totals or notes is not blamed on the split column.
    folder = _picture_folder(file.parent, [cells[columns["path"] :][:1] for _, cells in body[:8]])
    pictures = [_picture(row, columns, file, folder) for row in body]
    splits = row_splits(columns, headings, body, file)
    found, spellings, lines = Listing(), dict[str, str](), dict[str, tuple[int, str, str]]()
    for (line, _), (path, name), split in zip(body, pictures, splits, strict=True):
        place = f"{file}, line {line}"
        rough = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
        rough = re.sub(r"(?<=\d)[ ,'](?=\d{3}\b)", "", rough)  # 1 200 and 1200 are one class
        if spellings.setdefault(rough, name) != name:
            raise InputError(
                f"{place} has the label {name!r}, and an earlier line "
                f"{spellings[rough]!r}. Spell each class in one way."
            )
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


def _picture_folder(start: Path, first_rows: list[list[str]]) -> Path:
    """Return the list's own folder, or else the only one below it that has the first pictures."""
    names, folders = [name.replace("\\", "/") for row in first_rows for name in row], [start]
    if any(os.path.isfile(start / name) for name in names):  # noqa: PTH113 (any length)
        return start
    for _ in range(MOST_DEPTH):
        folders = [Path(e) for each in folders for e in _scanned(each) if e.is_dir()]
        found = [each for each in folders if all(os.path.isfile(each / n) for n in names)]  # noqa: PTH113
        if found:
            return found[0] if len(found) == 1 else start
    return start


def _scanned(folder: Path) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [entry for entry in entries if not entry.name.startswith((".", "__"))]
    return []


def _picture(row: Row, columns: dict[str, int], file: Path, folder: Path) -> tuple[str, str]:
    """Return a row's path and class name."""
    place, cells = f"{file}, line {row[0]}", row[1]
    cell = {key: cells[at] if at < len(cells) else "" for key, at in columns.items()}
    if not cell["path"] or cell["label"].casefold() in BLANKS:
        lacking = f"label ({cell['label']!r})" if cell["path"] else "path"
        raise InputError(f"{place} has no {lacking}. Fill it in, or delete the line.")
    name = tidy(cell["label"])
    if re.search(r"[\x00-\x08\x0e-\x1f\x7f]", name):
        raise InputError(f"{place} has a control character in the label {name!r}. Remove it.")
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", name):
        raise InputError(
            f"{place} has the label {name!r}. Write it as {name[:-4]} or {name[:-4]}000."
        )
    return _existing(folder, cell["path"], place), without_decimals(name)


def _rows(file: Path) -> list[Row]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES // 2**30} GiB.")
    try:
        text = file.read_text("utf-8-sig")
        # The separator is the one that parts the most lines, whatever title stands above them.
        start = text[: 2**16]
        separator = max("\t;,|", key=lambda each: _separator_score(start, each))
        if not _separator_score(start, separator)[0] and _separator_score(start, " ")[0]:
            separator = " "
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
        plain = [*map(plain_heading, cells)]
        named = {
            key: [n for n in HEADINGS[key] if n in plain] for key in ("path", "label", "split")
        }
        if named["path"] and named["label"]:
            best = [names[0] for names in named.values() if names]
            if twice := [name for name in best if plain.count(name) > 1]:
                raise InputError(f"{file} has two columns called {twice[0]}. Keep only one.")
            columns = {key: plain.index(names[0]) for key, names in named.items() if names}
            return columns, cells, _rectangular(rows[position + 1 :], cells, file)
        filled = [at for at, cell in enumerate(cells) if cell]
        if paths := [at for at in filled if _names_picture(file.parent, cells[at])]:
            others = [at for at in filled if at not in paths]
            if len(others) == 5 and not above and all(cells[at].isdecimal() for at in others[1:]):
                others = others[:1]  # and a bounding box
            if len(paths) == len(others) == 1 and not any(map(_is_split, above)):
                columns = {"path": paths[0], "label": others[0]}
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
    # Unlike Path's methods, these do not raise on a name like ~a.jpg, or on one that is too long.
    path = folder / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    forms = unicodedata.normalize("NFC", str(path)), unicodedata.normalize("NFD", str(path))
    for spelt in *forms, str(path):  # macOS stores accents apart from their letters
        if os.path.isfile(spelt):  # noqa: PTH113
            return spelt
    raise InputError(
        f"{place} names {path}, which does not exist. Paths start at the CSV's folder."
    )
