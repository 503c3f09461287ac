"""Turn a study's results into tables, with the published values beside them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from unshaken.findings import from_stored
from unshaken.reports.plots import Chart
from unshaken.reports.tables import Table
from unshaken.studies import scaling
from unshaken.studies.cells import Cell, caption
from unshaken.studies.figures import Figures
from unshaken.studies.runner import StudyRunner
from unshaken.studies.study_plan import MeasurementJob, StudyPlan, TablePlan

LEGEND = (
    "Shares are in percent, as the mean ± the standard deviation over seeds. "
    "Published values follow in brackets."
)
# Findings that tables omit, because they are routine or the table's conditions state them.
EXPECTED = ("loose-bound", "misleading-gradients", "selected-on-test")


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
        notes = filter(None, [caption(self.cells, [*columns]), *self._conditions()])
        headings, maths = ["", *columns], self.study_plan.maths
        return Table(self.table_plan.title, headings, rows, [*notes, *self._findings()], maths)

    def records(self) -> Iterator[dict[str, Any]]:
        conditions = " ".join(self._conditions())
        for row, cells in self.cells.items():
            for column, cell in cells.items():
                yield {
                    **{"table": self.table_plan.title, "row": row, "column": column},
                    **{"mean": cell.mean, "deviation": cell.deviation, "seeds": len(cell.results)},
                    "published": cell.published and cell.published.mean,
                    "published_deviation": cell.published and cell.published.deviation,
                    **{"images": cell.stated("images"), "scale": self.study_plan.options.scale},
                    **{"failure": cell.failure, "conditions": conditions},
                    "certified": cell.certified,
                    **{"threat": cell.stated("threat"), "suite": cell.stated("suite")},
                }

    def charts(self) -> list[Chart]:
        drawn = Figures(self.cells, self.runner).drawn(self.table_plan.grid.figures)
        shrunk = (
            [scaling.description(scale)] if (scale := self.study_plan.options.scale) < 1 else []
        )
        return [
            replace(each, caption=" ".join([each.caption, *shrunk]), maths=self.study_plan.maths)
            for each in drawn
        ]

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
