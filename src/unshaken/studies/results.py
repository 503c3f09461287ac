"""Turn a study's results into tables and charts, with the published values beside them."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from unshaken.findings import from_stored
from unshaken.reports import charts
from unshaken.reports.plots import Chart, Line
from unshaken.reports.tables import Table
from unshaken.runs import RunFolder
from unshaken.studies import scaling
from unshaken.studies.format import Figure, Published
from unshaken.studies.measuring import MeasurementResult
from unshaken.studies.runner import StudyRunner
from unshaken.studies.study_plan import MeasurementJob, StudyPlan, TablePlan

LEGEND = (
    "Shares are in percent, as the mean ± the standard deviation over seeds. "
    "Published values follow in brackets."
)
# Findings that tables omit, because they are routine or the table's conditions state them.
EXPECTED = ("loose-bound", "misleading-gradients", "selected-on-test")
MASKING = {"fgsm_loss": "Loss under FGSM", "pgd_accuracy": "Accuracy under PGD"}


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
        share = re.search("(accuracy|share|probability)$", measure.metric or "accuracy")
        return values if not share else [100 * value for value in values]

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

    @property
    def images(self) -> int | None:
        return self.results[0].get("images") if self.results else None

    def __str__(self) -> str:
        ours = f"{self.mean:.2f}" if self.results else "failed" if self.failure else "not run"
        ours += "" if self.deviation is None else f" ± {self.deviation:.2f}"
        ours += "" if self.certified is None else f", {self.certified:.2f} certified"
        if 0 < len(self.results) < len(self.jobs):
            ours += f", {len(self.results)} of {len(self.jobs)} seeds"
        return f"{ours} ({self.published})" if self.published else ours


class Results:
    """The results of one table, which it renders as text, CSV records and charts."""

    def __init__(self, table_plan: TablePlan, study_plan: StudyPlan, runner: StudyRunner) -> None:
        self.table_plan, self.study_plan, self.runner = table_plan, study_plan, runner
        self.cells = {
            row: {column: self._cell(row, column, jobs) for column, jobs in columns.items()}
            for row, columns in table_plan.cells.items()
        }

    def table(self) -> Table:
        columns = next(iter(self.cells.values()))
        rows = [[row, *map(str, cells.values())] for row, cells in self.cells.items()]
        return Table(
            self.table_plan.title, ["", *columns], rows, [*self._conditions(), *self._findings()]
        )

    def records(self) -> Iterator[dict[str, Any]]:
        conditions = " ".join(self._conditions())
        for row, cells in self.cells.items():
            for column, cell in cells.items():
                yield {
                    **{"table": self.table_plan.title, "row": row, "column": column},
                    **{"mean": cell.mean, "deviation": cell.deviation, "seeds": len(cell.results)},
                    "published": cell.published and cell.published.mean,
                    "published_deviation": cell.published and cell.published.deviation,
                    **{"images": cell.images, "scale": self.study_plan.options.scale},
                    **{"failure": cell.failure, "conditions": conditions},
                    "certified": cell.certified,
                }

    def charts(self) -> list[Chart]:
        drawn = [chart for figure in self.table_plan.grid.figures for chart in self._draw(figure)]
        return [chart for chart in (*drawn, *self._masking()) if any(len(n.y) for n in chart.lines)]

    def _cell(self, row: str, column: str, jobs: Sequence[MeasurementJob]) -> Cell:
        grid, failures = self.table_plan.grid, self.runner.failures
        published = dict(zip(grid.columns, grid.published.get(row, ()), strict=False)).get(column)
        failure = next((failures[job.key] for job in jobs if job.key in failures), None)
        return Cell(jobs, [*filter(None, map(self.runner.result, jobs))], failure, published)

    def _conditions(self) -> Iterator[str]:
        options, jobs = self.study_plan.options, list(self.table_plan.measurements())
        if options.scale < 1:
            yield scaling.description(options.scale)
        for name, other in self.study_plan.replaced.items():
            if any(job.run.config.data == other for job in jobs):
                yield f"Other data: {other.rpartition('/')[2] or other} stands in for {name}."
        if options.seeds and options.seeds < (seeds := len(self.table_plan.grid.seeds)):
            yield f"Only {options.seeds} of the study's {seeds} seeds ran."
        if options.limit:
            yield f"Attacks ran on at most {options.limit:,} test images."
        if options.suite != "standard":
            yield f"The {options.suite} suite ran in place of the standard suite."
        if any(job.run.config.select_on == "test" for job in jobs):
            yield "Selected on test data: the test images chose each best epoch, which flatters it."
        yield from self.table_plan.grid.notes

    def _findings(self) -> Iterator[str]:
        rows: dict[str, dict[str, None]] = {}
        for row, cells in self.cells.items():
            for cell in cells.values():
                found = (finding for each in cell.results for finding in from_stored(each))
                names = [each.kind.title for each in found if each.code not in EXPECTED]
                for name in [*names, *([f"Failed ({cell.failure})"] if cell.failure else [])]:
                    rows.setdefault(name, {})[row] = None
        return (f"{name}: {'; '.join(found)}." for name, found in rows.items())

    def _draw(self, figure: Figure) -> Iterator[Chart]:
        rows = [row for row in self.cells if row in (figure.rows or self.cells)]
        if figure.columns:
            grid = self.table_plan.grid
            plain = any(grid.columns[column].metric for column in figure.columns)
            lines = []
            for colour, column in enumerate(figure.columns):
                cells = ((row, self.cells[row].get(column)) for row in rows)
                means = {row: cell.mean for row, cell in cells if cell}
                unit = 1 if plain else 100
                points = {row: mean / unit for row, mean in means.items() if mean is not None}
                lines.append(Line(column, [*points], [*points.values()], colour))
            yield Chart(figure.title, "", lines, "" if plain else "y")
        histories = {row: self._history(row) for row in rows}
        for row in rows if figure.loss_ranges else ():
            yield charts.loss_ranges(
                f"{figure.title}: {row}", histories[row], str(figure.loss_ranges)
            )
        if figure.metrics:
            lines = []
            for colour, row in enumerate(rows):
                first, *others = (
                    charts.line(row, histories[row], key, colour) for key in figure.metrics
                )
                lines += [first, *(replace(each, name=None, style="dashed") for each in others)]
            shares = all(0 <= y <= 1 for each in lines for y in each.y)
            yield Chart(figure.title, "epoch", lines, "y" if shares else "")

    def _history(self, row: str) -> list[dict[str, float]]:
        """Average the row's training history over the seeds that have finished."""
        runs = (job.run for job in next(iter(self.cells[row].values())).jobs)
        folders = [self.runner.runs / run.key for run in runs if self.runner.is_trained(run)]
        epochs = zip(*(RunFolder(folder).history() for folder in folders), strict=False)
        return [
            {key: statistics.fmean(each[key] for each in rows) for key in rows[0]}
            for rows in epochs
        ]

    def _masking(self) -> Iterator[Chart]:
        cells = [(row, cell) for row, columns in self.cells.items() for cell in columns.values()]
        curves = [
            (row, c.results[0]["curves"])
            for row, c in cells
            if c.results and "curves" in c.results[0]
        ]
        for key, title in MASKING.items():
            lines = [
                Line(row, [x for x, _ in each[key]], [y for _, y in each[key]], colour)
                for colour, (row, each) in enumerate(curves)
            ]
            yield Chart(title, "eps", lines, "y" if key == "pgd_accuracy" else "")
