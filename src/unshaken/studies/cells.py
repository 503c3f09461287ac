"""One cell of a study's table, and the caption that says what some cells measured."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unshaken.studies.format import Published
from unshaken.studies.measuring import MeasurementResult
from unshaken.studies.study_plan import MeasurementJob


@dataclass(frozen=True)
class Cell:
    """One cell of a table: its results over the seeds, and any failure or published value."""

    jobs: Sequence[MeasurementJob]
    results: Sequence[MeasurementResult]
    failure: str | None
    published: Published | None

    @property
    def values(self) -> list[float]:
        measure, values = self.jobs[0].measure, [result["value"] for result in self.results]
        if measure.below is not None:
            return [100.0 * (value < measure.below) for value in values]
        return [100 * value for value in values] if self.is_share else values

    @property
    def is_share(self) -> bool:
        return is_share(self.jobs[0].measure.metric or "accuracy")

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        spread = len(self.values) > 1 and self.jobs[0].measure.below is None
        return statistics.stdev(self.values) if spread else None

    @property
    def certified(self) -> float | None:
        shares = [result.get("certified") for result in self.results]
        known = [100 * share for share in shares if share is not None]
        return statistics.fmean(known) if known else None

    def stated(self, key: str) -> Any:
        """Return the `threat`, `suite` or number of `images`. Seeds that differ are all named."""
        values = [*dict.fromkeys(result[key] for result in self.results if key in result)]
        return " or ".join(map(str, values)) if len(values) > 1 else next(iter(values), None)

    @property
    def test(self) -> str | None:
        if (images := self.stated("images")) is None:
            return None
        count = f"{images:,}" if isinstance(images, int) else images
        threat, suite = self.stated("threat"), self.stated("suite")
        attack = f"under {threat}, suite {suite}" if threat else self.jobs[0].measure.attack
        return f"{attack or 'without an attack'}, on {count} test images"

    def __str__(self) -> str:
        ours = f"{self.mean:.2f}" if self.results else "failed" if self.failure else "not run"
        ours += "" if self.deviation is None else f" ± {self.deviation:.2f}"
        ours += "" if self.certified is None else f", {self.certified:.2f} certified"
        if 0 < len(self.results) < len(self.jobs):
            ours += f", {len(self.results)} of {len(self.jobs)} seeds"
        return f"{ours} ({self.published})" if self.published else ours


Cells = Mapping[str, Mapping[str, Cell]]
"""Indexed by row and then by column."""


def is_share(metric: str) -> bool:
    return bool(re.search("(accuracy|share|probability)$", metric))


def caption(cells: Cells, columns: Sequence[str]) -> str:
    """Say how each column was measured. Columns that agree share a sentence."""
    sentences: dict[str, list[str]] = {}
    for column in columns:
        tests: dict[str, list[str]] = {}
        for row, of_row in cells.items():
            if column in of_row and (test := of_row[column].test):
                tests.setdefault(test, []).append(row)
        for test, rows in tests.items():
            whose = f" for {'; '.join(rows)}" if len(tests) > 1 else ""
            sentences.setdefault(f"{whose}: {test}.", []).append(column)
    return " ".join("; ".join(named) + rest for rest, named in sentences.items())
