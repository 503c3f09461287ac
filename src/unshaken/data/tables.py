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
FLAGS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
SHORT_NAMES = {
    **dict.fromkeys(("tr", "trn"), "train"),
    **dict.fromkeys(("va", "vl", "vld"), "val"),
    **dict.fromkeys(("te", "ts", "tst"), "test"),
}
# These words leave a split's meaning as it is. Any other may change it, as in pcr_test or test rig.
PLAIN_SPLIT = re.compile(
    r"(?:is|in|for|as|used?|public|private|internal|external|official|final)*"
    r"(train(?:ing|val)?|trn|val(?:id|idation)?|dev|eval(?:uation)?|test(?:ing)?|tst|h[eo]ldout)"
    r"(?:(?:data|set|subset|split|fold|flag|only|img|image|sample|example|row)s?)*"
)
SPLIT_HINTS = {"split", "fold", "set", "subset", "dataset", "partition", "usage", "phase", "mode"}
MOST_SPLIT_NAMES = 8  # a column with more values holds paths or notes
BLANKS = {"", "nan", "na", "n/a", "#n/a", "null"}

Row = tuple[int, list[str]]


def list_table(file: Path) -> Listing:
    """Read a CSV list of pictures. Its paths are relative to the file's own folder."""
    rows = _rows(file)
    columns, headings, body = _columns(rows, file)
    # Pictures come first, so that a line of totals or notes is not blamed on the split column.
    pictures = [_picture(row, columns, file) for row in body]
    splits = _splits(columns, headings, body, file)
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


def _picture(row: Row, columns: dict[str, int], file: Path) -> tuple[str, str]:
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
    return _existing(file.parent, cell["path"], place), _whole(name)


def _splits(columns: dict[str, int], headings: list[str], body: list[Row], file: Path) -> list[str]:
    """Return each row's split. The column is recognised by its heading, or else by its values."""

    def column(at: int) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in body]

    found = {}
    if "split" in columns:
        found[headings[columns["split"]]] = column(columns["split"])
    else:
        for at, heading in enumerate(headings):
            if at in columns.values() or len(set(cells := column(at))) < 2:
                continue
            if _holds_splits(heading, set(cells)):
                found[heading] = cells
            elif names := _flagged_splits(heading, cells, file):
                found[heading] = names
    readings = [_named_splits(names, heading, body, file) for heading, names in found.items()]
    if any(reading != readings[0] for reading in readings):
        raise InputError(
            f"In {file}, the columns {listing(found)} name different splits. "
            "Call the right one split."
        )
    return readings[0] if readings else ["all"] * len(body)


def _words(text: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]


def _whole(cell: str) -> str:
    """Drop the .0 that pandas and spreadsheets give whole numbers."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def _plain_split(text: str) -> str | None:
    """Return the split of a text that says nothing else, such as istrain or Public Test."""
    match = PLAIN_SPLIT.fullmatch("".join(_words(text)))
    return _split_of(match[1]) if match else None


def _split_of(name: str) -> str | None:
    name = re.sub(r"(?i)held(?=[ _-]?out)", "hold", name)
    return SHORT_NAMES.get(name.casefold()) or split_named(name)


def _holds_splits(heading: str, values: set[str]) -> bool:
    """Return whether a column is meant to name splits, even if some values name none."""
    values = {value for value in values if value.casefold() not in BLANKS}
    named = {_split_of(value) for value in values}
    if None not in named and len(named) > 1:
        return True
    if SPLIT_HINTS.intersection(_words(heading)):
        return any(named)
    if len(values) > MOST_SPLIT_NAMES:
        return False
    # Among other values, train may be a vehicle, tr a language, and test rig a place.
    plain = {_plain_split(value) for value in values if value.casefold() != "train"}
    return any(plain) or named == {"train"} or len(set(map(split_named, values)) - {None}) > 1


def _flagged_splits(heading: str, cells: list[str], file: Path) -> list[str] | None:
    """Read the flags under a heading like is_test. Refuse those that could be something else."""

    def unclear(reason: str) -> InputError:
        return InputError(
            f"In {file}, {heading} {reason}. Add a column called split, with train, val or test, "
            "or rename this one."
        )

    keys = [_whole(cell.casefold()) for cell in cells]
    values, words = set(keys) - BLANKS, _words(heading)
    mentioned = set(map(_plain_split, words)) - {None}
    question = words[:1] in (["is"], ["in"])
    if not (marked := _plain_split(heading)):
        suggestive = "split" in words or len(mentioned) > 1 or (mentioned and question)
        if suggestive and 0 < len(values) <= MOST_SPLIT_NAMES:
            raise unclear("may mark a split, but does not say which images are for training")
        return None
    if strange := values - FLAGS.keys():
        if len(values) > 2 and not question and strange == values:  # such as names of lab tests
            return None
        raise unclear(f"may mark a split, but {min(strange)!r} is not a flag such as 1 or 0")
    if BLANKS.intersection(keys) and not all(FLAGS[value] for value in values):
        raise unclear("has blank cells, which may mean yes or no")
    flags = [FLAGS.get(key, False) for key in keys]
    if len(set(flags)) < 2:
        return None
    if marked == "val" and 2 * sum(flags) > len(flags):
        raise unclear("may mark validation images, or sound ones")
    return [marked if flag else "test" if marked == "train" else "train" for flag in flags]


def _named_splits(names: list[str], heading: str, body: list[Row], file: Path) -> list[str]:
    splits = {}
    for name, (line, _) in zip(names, body, strict=True):
        if name not in splits:
            if (split := _split_of(name)) is None:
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
    # Unlike Path's methods, these do not raise on a name like ~a.jpg, or on one that is too long.
    path = folder / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
    forms = unicodedata.normalize("NFC", str(path)), unicodedata.normalize("NFD", str(path))
    for spelt in *forms, str(path):  # macOS stores accents apart from their letters
        if os.path.isfile(spelt):  # noqa: PTH113
            return spelt
    raise InputError(
        f"{place} names {path}, which does not exist. Paths start at the CSV's folder."
    )
