"""The charts beside a study's table: means over the seeds, with a band for their spread."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from unshaken.reports import charts
from unshaken.reports.plots import STYLES, Chart, Line
from unshaken.runs import RunFolder
from unshaken.studies.cells import Cell, Cells, caption, is_share
from unshaken.studies.format import Figure
from unshaken.studies.runner import StudyRunner
from unshaken.threats import Threat
from unshaken.training.method_choice import method_of

MASKING = {
    "fgsm_loss": ("Loss under FGSM", "mean cross-entropy"),
    "pgd_accuracy": ("Accuracy under PGD", "accuracy"),
}


class Figures:
    """Draws from a table's cells, and from the histories of their runs."""

    def __init__(self, cells: Cells, runner: StudyRunner) -> None:
        self.cells = cells
        self.runs = {
            row: [
                RunFolder(job.run.folder(runner.runs))
                for job in next(iter(columns.values())).jobs
                if runner.is_trained(job.run)
            ]
            for row, columns in cells.items()
        }

    def drawn(self, figures: Sequence[Figure]) -> list[Chart]:
        every = [*(chart for figure in figures for chart in self._draw(figure)), *self._masking()]
        return [chart for chart in every if any(len(line.y) for line in chart.lines)]

    def _draw(self, figure: Figure) -> Iterator[Chart]:
        rows = [row for row in self.cells if row in (figure.rows or self.cells)]
        if figure.columns:
            yield self._across_rows(figure, {row: self.cells[row] for row in rows})
        for row in rows if figure.loss_ranges else ():
            title, kind = f"{figure.title}: {row}", str(figure.loss_ranges)
            chart = charts.loss_ranges(title, self._histories(row), kind)
            yield replace(chart, caption=self._training_caption([row], validation=False))
        for first in range(0, len(figure.metrics), len(STYLES)):
            yield self._over_epochs(figure, rows, figure.metrics[first:][: len(STYLES)])

    def _across_rows(self, figure: Figure, cells: Cells) -> Chart:
        measured = {
            column: {
                row: c[column] for row, c in cells.items() if column in c and c[column].results
            }
            for column in figure.columns
        }
        shares = all(cell.is_share for column in measured.values() for cell in column.values())
        unit, lines = 100 if shares else 1, []
        for colour, (column, of_rows) in enumerate(measured.items()):
            means = [(cell.mean or 0) / unit for cell in of_rows.values()]
            spreads = [(cell.deviation or 0) / unit for cell in of_rows.values()]
            lines.append(Line(column, [*of_rows], means, colour, deviations=spreads))
        label = figure.y_label or ("accuracy" if shares else ", ".join(figure.columns))
        chart = Chart(figure.title, figure.x_label or "row", label, lines, "y" if shares else "")
        return replace(chart, caption=caption(cells, figure.columns))

    def _over_epochs(self, figure: Figure, rows: Sequence[str], metrics: Sequence[str]) -> Chart:
        styles, lines = dict(zip(STYLES, metrics, strict=False)), []
        for colour, row in enumerate(rows):
            histories = self._histories(row)
            for style, metric in styles.items():
                drawn = charts.line(row if style == STYLES[0] else None, histories, metric, colour)
                lines.append(replace(drawn, style=style))
        kinds = {metric.rpartition("_")[2] for metric in metrics}
        words = {style: _in_words(metric) for style, metric in styles.items()}
        label = kinds.pop() if len(kinds) == 1 < len(metrics) else ", ".join(words.values())
        return Chart(
            *(figure.title, "epoch", figure.y_label or label, lines),
            percent="y" if all(map(is_share, metrics)) else "",
            styles=words if len(words) > 1 else {},
            caption=self._training_caption(rows, any("val_" in metric for metric in metrics)),
        )

    def _histories(self, row: str) -> list[charts.History]:
        return [run.history() for run in self.runs[row]]

    def _training_caption(self, rows: Sequence[str], validation: bool) -> str:
        conditions: dict[str, list[str]] = {}
        for row in (each for each in rows if self.runs[each]):
            config, sizes = self.runs[row][0].config(), self.runs[row][0].info().sizes
            text = f"under {Threat(config.eps, config.norm)}, on {sizes['train']:,} training images"
            if validation:
                attack, kind = method_of(config).selection, config.select_on
                text += f", and validated by a {attack.steps}-step {attack.attack} attack on "
                text += f"{sizes['val']:,} {'test' if kind == 'test' else 'held-out'} images"
            conditions.setdefault(text, []).append(row)
        return " ".join(
            f"{'; '.join(named) + ': trained' if len(conditions) > 1 else 'Trained'} {text}."
            for text, named in conditions.items()
        )

    def _masking(self) -> Iterator[Chart]:
        found = [
            (row, column, cell)
            for row, columns in self.cells.items()
            for column, cell in columns.items()
            if cell.results and "curves" in cell.results[0]
        ]
        said = caption(self.cells, [*dict.fromkeys(column for _, column, _ in found)])
        for key, (title, label) in MASKING.items():
            lines = [_curve(row, cell, key, colour) for colour, (row, _, cell) in enumerate(found)]
            yield Chart(title, "eps", label, lines, "y" if is_share(key) else "", caption=said)


def _curve(row: str, cell: Cell, key: str, colour: int) -> Line:
    curves = [[{"eps": x, key: y} for x, y in result["curves"][key]] for result in cell.results]
    return charts.line(row, curves, key, colour, x="eps")


def _in_words(metric: str) -> str:
    return metric.replace("val_", "validation_").replace("_", " ")
