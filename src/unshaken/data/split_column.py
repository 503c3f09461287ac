"""Find the column of a table that says which split each row is in."""

import re
from pathlib import Path

from unshaken.data.split_names import split_named
from unshaken.errors import InputError, listing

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
"""A line's number and its cells."""


def row_splits(
    columns: dict[str, int], headings: list[str], body: list[Row], file: Path
) -> list[str]:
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


def without_decimals(cell: str) -> str:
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

    keys = [without_decimals(cell.casefold()) for cell in cells]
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
