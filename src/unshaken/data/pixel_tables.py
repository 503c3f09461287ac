"""Read a CSV file that has an image in each row: a label, and a number for each pixel."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from unshaken.data.arrays import colours_come_last, from_blocks
from unshaken.data.headings import key_for
from unshaken.data.images import Images, block_size
from unshaken.data.listing import PICTURE
from unshaken.data.split_column import BLANKS, Row, row_splits, without_decimals
from unshaken.errors import InputError, listing

FEWEST_PIXELS = 16
SURVEYED = 500  # rows, which decide the layout and the range of the values
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
PIXEL_HEADING = re.compile(r"(?!unnamed)\D*\d[\dx_ .,-]*[rgb]?", re.I)


@dataclass(frozen=True)
class _Table:
    """Where a file's labels and pixels are."""

    file: Path
    separator: str
    headings: list[str]
    first_line: int
    label: int
    pixels: list[int]
    """A single column holds all of an image's numbers, with spaces between them."""


def holds_pixels(file: Path) -> bool:
    return _first_row(file) is not None


def pixel_splits(file: Path) -> dict[str, Callable[[], Images]]:
    table = _layout(file)
    others = [at for at in range(len(table.headings)) if at not in {*table.pixels}]
    splits = ["all"]
    if len(others) > 1:  # any of them may name splits
        names = [table.headings[at] for at in others]
        rows = [(line, [cells[at] for at in others]) for line, cells in _body(table)]
        known = {"label": others.index(table.label)}
        known |= {"split": names.index(name)} if (name := key_for("split", names)) else {}
        splits = row_splits(known, names, rows, file)
    whole = cache(partial(_read, table))

    def read(split: str) -> Images:
        rows = [at for at, each in enumerate(splits) if each == split]
        return whole() if len(rows) == len(splits) else whole().select(torch.tensor(rows))

    return {split: partial(read, split) for split in dict.fromkeys(splits)}


def _rows(file: Path, separator: str) -> Iterator[Row]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
            yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
    except UnicodeDecodeError:
        raise InputError(f'{file} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise InputError(f"{file} is not a valid CSV file ({error}).") from None


def _first_row(file: Path) -> tuple[str, list[Row]] | None:
    """Return the separator, and the file's first rows up to one that is mostly numbers."""
    for separator in "\t;|,":
        start = [*islice(_rows(file, separator), 8)]
        for at, (_, cells) in enumerate(start):
            if any(map(PICTURE.search, cells)):
                return None
            words = [word for cell in cells for word in cell.split()]
            numbers = sum(bool(NUMBER.fullmatch(word)) for word in words)
            if len(cells) > 1 and numbers >= max(FEWEST_PIXELS, 0.8 * len(words)):
                return separator, start[: at + 1]
    return None


def _layout(file: Path) -> _Table:
    found = _first_row(file)
    assert found is not None
    separator, (*above, (line, cells)) = found
    names = [cell.strip() for cell in cells]
    counted = [name for name in names if name.isdecimal()]  # as pandas numbers unnamed columns
    counts_up = len(counted) >= FEWEST_PIXELS and all(np.diff([*map(int, counted)]) == 1)
    if above and sum(map(bool, above[-1][1])) > 1 and not counts_up:
        names = [cell.strip() for cell in above[-1][1]]
    elif counts_up:
        line += 1
    else:
        names = [str(at) if cell else "" for at, cell in enumerate(names)]
    label = key_for("label", names)
    pixels = [at for at, name in enumerate(names) if PIXEL_HEADING.fullmatch(name)]
    pixels.sort(key=lambda at: [*map(int, re.findall(r"\d+", names[at]))])  # pixel10 after pixel2
    if len(pixels) < FEWEST_PIXELS:
        pixels = [at for at, cell in enumerate(cells) if len(cell.split()) >= FEWEST_PIXELS][:1]
    if label is not None and pixels:
        return _Table(file, separator, names, line, names.index(label), pixels)
    if all(map(str.isdecimal, filter(None, names))) and _shape(len(pixels) - 1):
        at = _label_at_an_end(_Table(file, separator, names, line, pixels[0], pixels))
        return _Table(file, separator, names, line, at, [each for each in pixels if each != at])
    raise InputError(
        f"{file} holds pixels, and needs a column called label beside numbered ones, such as "
        f"pixel0 and pixel1. It has {listing(filter(None, names), 3)}."
    )


def _label_at_an_end(table: _Table) -> int:
    """A label is a whole number that varies. Unlike a pixel, it does not follow its neighbour."""
    rows = [*islice(_body(table), SURVEYED)]
    for at in table.pixels[0], table.pixels[-1]:
        if not any(NUMBER.fullmatch(cells[at].strip()) for _, cells in rows):
            return at
    values = _numbers(table, rows)
    likeness = {
        table.pixels[end]: np.nan_to_num(_correlation(values[:, end], values[:, beside]))
        for end, beside in ((0, 1), (-1, -2))
        if np.ptp(values[:, end]) and not (values[:, end] % 1).any()
    }
    ends = sorted(likeness, key=likeness.__getitem__)
    if len(ends) == 1 or (ends and likeness[ends[1]] - likeness[ends[0]] > 4 / len(rows) ** 0.5):
        return ends[0]
    raise InputError(
        f"In {table.file}, the label could be the first column or the last. Add a line of "
        "headings, with label for it, and pixel0, pixel1 and so on for the others."
    )


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return np.corrcoef(a, b)[0, 1]


def _body(table: _Table) -> Iterator[Row]:
    needed = max(at for at, name in enumerate(table.headings) if name) + 1
    for line, cells in _rows(table.file, table.separator):
        if line >= table.first_line:
            if len(cells) < needed or any(map(str.strip, cells[len(table.headings) :])):
                raise InputError(
                    f"{table.file}, line {line} has {len(cells):,} cells, not {needed:,}. "
                    "Complete it, or delete it."
                )
            yield line, cells + [""] * (len(table.headings) - len(cells))


def _numbers(table: _Table, rows: list[Row]) -> np.ndarray:
    span = slice(table.pixels[0], table.pixels[-1] + 1)
    in_one_run = table.pixels == [*range(span.start, span.stop)]
    texts = [
        " ".join(cells[span] if in_one_run else (cells[at] for at in table.pixels))
        for _, cells in rows
    ]
    try:
        values = np.loadtxt((t.replace(",", ".") for t in texts), np.float32, None, ndmin=2)
        if len(values) == len(rows) and len(table.pixels) in (1, values.shape[1]):
            return values
    except ValueError:
        pass
    count = len(table.pixels) if len(table.pixels) > 1 else len(texts[0].split())
    sound = (len(w) == count and all(map(NUMBER.fullmatch, w)) for w in map(str.split, texts))
    line = next((line for (line, _), good in zip(rows, sound, strict=True) if not good), rows[0][0])
    raise InputError(f"{table.file}, line {line} has a pixel that is missing, or is not a number.")


def _shape(count: int) -> tuple[int, int, int] | None:
    shapes = ((c, side, side) for c in (1, 3) if c * (side := math.isqrt(count // c)) ** 2 == count)
    return next(shapes, None)


def _read(table: _Table) -> Images:
    if not (first := [*islice(_body(table), SURVEYED)]):
        raise InputError(f"{table.file} has headings, but no images.")
    survey = _numbers(table, first)
    if not (shape := _shape(survey.shape[1])):
        raise InputError(
            f"{table.file} has {survey.shape[1]:,} pixels in a row, which is no square image in "
            "grey or colour. Reshape them yourself, and save an .npz file."
        )
    if (colours_last := shape[0] == 3 and colours_come_last(survey, shape[1])) is None:
        raise InputError(
            f"In {table.file}, the colours could come pixel by pixel or plane by plane. Reshape "
            "them yourself, and save an .npz file."
        )
    in_levels, labels = survey.max() > 1, list[str]()

    def blocks() -> Iterator[torch.Tensor]:
        body = _body(table)
        while rows := [*islice(body, block_size(shape) // 8 + 1)]:  # text takes more room
            labels.extend(_label(table, row) for row in rows)
            pixels = torch.from_numpy(_in_range(table, rows, 255 if in_levels else 1))
            if colours_last:
                pixels = pixels.view(-1, *shape[1:], 3).permute(0, 3, 1, 2)
            pixels = pixels.reshape(-1, *shape)
            yield pixels.round().byte() if in_levels else pixels

    def all_labels() -> Iterator[np.ndarray]:
        words = Counter(label for label in labels if not label.isdecimal())
        if words.total() < len(labels) / 2 and (odd := [w for w in words if words[w] == 1]):
            raise InputError(
                f"In {table.file}, image {labels.index(odd[0])} has the label {odd[0]!r}, and most "
                "others have a class number. Correct it, or delete its line."
            )
        yield np.array(labels, object if words else int)

    return from_blocks(blocks(), all_labels())


def _in_range(table: _Table, rows: list[Row], white: int) -> np.ndarray:
    values = _numbers(table, rows)
    sound = (values >= 0) & (values <= white) & ((white == 1) | (values == values.round()))
    if not sound.all():
        row, column = np.argwhere(~sound)[0]
        raise InputError(
            f"{table.file}, line {rows[row][0]} has the pixel {values[row, column]:g}. Pixels must "
            "all be whole numbers from 0 to 255, or all lie from 0 to 1."
        )
    return values


def _label(table: _Table, row: Row) -> str:
    cell = row[1][table.label].strip()
    if cell.casefold() in BLANKS:
        raise InputError(f"{table.file}, line {row[0]} has no label. Fill it in, or delete it.")
    if NUMBER.fullmatch(cell) and "e" in cell.lower():  # as numpy.savetxt writes numbers
        cell = f"{float(cell.replace(',', '.')):f}"
    return without_decimals(cell)
