"""Store a run's metrics by epoch. Each epoch appends a line, so saving takes constant time."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

from unshaken.runs import files

METRICS = "metrics.csv"
JOURNAL = "state-history.jsonl"  # part of the checkpoint, since people edit and delete tables

Row = dict[str, float]


class HistoryWriter:
    """This keeps metrics.csv and the checkpoint's journal up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._written, self._columns = folder, 0, list[str]()

    def write(self, history: Sequence[Row]) -> None:
        """Append new rows. The first call overwrites what a killed process left behind."""
        new = history[self._written :]
        journal = "".join(json.dumps(row) + "\n" for row in new)
        (files.append if self._written else files.write)(self._folder / JOURNAL, journal)
        if all(key in self._columns for row in new for key in row) and self._has_table:
            files.append(self._folder / METRICS, files.csv_lines(new, self._columns))
        else:
            self.write_table(history)
        self._written = len(history)

    def write_table(self, history: Sequence[Row]) -> None:
        self._columns = list(dict.fromkeys(key for row in history for key in row))
        files.write_csv(self._folder / METRICS, history, self._columns)

    @property
    def _has_table(self) -> bool:
        return (self._folder / METRICS).exists()


def read_journal(folder: Path, epochs: int) -> list[Row]:
    with files.reading(path := folder / JOURNAL):
        lines = path.read_text("utf-8").splitlines()[:epochs] if epochs else []
        if len(lines) < epochs:
            raise ValueError("it is cut off")
        return [json.loads(line) for line in lines]


def read_table(folder: Path, finished: bool) -> list[Row]:
    with files.reading(path := folder / METRICS):
        text = path.read_text("utf-8-sig")
        rows = csv.DictReader(io.StringIO(text if finished else text[: text.rfind("\n") + 1]))
        return [{key: _number(cell) for key, cell in row.items() if cell} for row in rows]


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell)
