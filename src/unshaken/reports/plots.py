"""Draw line charts as SVG or PDF."""

import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from unshaken.reports.tables import FORMULA, latex_text, one_line

if TYPE_CHECKING:  # matplotlib is slow to import, and most commands draw nothing
    from matplotlib.axes import Axes

COLOURS = (
    *("#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2"),
    *("#db2777", "#65a30d", "#78350f", "#475569", "#111827"),
)
STYLE: Any = {
    **{"font.size": 9, "font.family": "sans-serif", "svg.fonttype": "none", "svg.hashsalt": ""},
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
UNDATED: dict[str, Any] = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
LONGEST_NAME, LONGEST_IN_TWO_COLUMNS = 60, 28
BAND = "± 1 standard deviation over seeds"

Style = Literal["solid", "dashed", "dotted", "dashdot"]
STYLES: tuple[Style, ...] = ("solid", "dashed", "dotted", "dashdot")


@dataclass(frozen=True)
class Line:
    """One series of a chart. It appears in the legend if it has a name."""

    name: str | None
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    colour: int = 0
    style: Style = "solid"
    deviations: Sequence[float] = ()
    """Over seeds. They are drawn as a band."""


@dataclass(frozen=True)
class Chart:
    """A line chart. `percent` names the axes that show fractions as percentages."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    percent: Literal["", "y", "xy"] = "y"
    styles: Mapping[Style, str] = field(default_factory=dict)
    """What each line style means, for the legend."""
    caption: str = ""
    maths: bool = False
    """Whether text between dollar signs is a formula."""

    @cached_property
    def svg(self) -> bytes:
        return self.drawn("svg")

    def as_latex(self, file: str) -> str:
        """Return a figure environment with the caption, which includes the picture in `file`."""
        caption = latex_text(f"{self.title}. {self.caption}", self.maths)
        lines = [r"\begin{figure}", r"\centering", rf"\includegraphics{{{file}}}"]
        return "\n".join([*lines, rf"\caption{{{caption}}}", r"\end{figure}", ""])

    def drawn(self, kind: str) -> bytes:
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        # In an SVG the browser draws the text, so letters that matplotlib's font lacks do no harm.
        with rc_context(STYLE), warnings.catch_warnings(action="ignore"):
            axes = (figure := Figure(layout="constrained")).add_subplot()
            handles, labels = self._legend()
            columns = 1 if any(len(label) > LONGEST_IN_TWO_COLUMNS for label in labels) else 2
            figure.set_size_inches(4.4, 2.8 + 0.17 * len(labels) / columns)
            self._draw_lines(axes)
            self._draw_axes(axes)
            if labels:
                place: Any = {"loc": "outside lower center", "ncols": columns}
                figure.legend(handles, labels, **place, frameon=False, fontsize=8)
            figure.savefig(file := io.BytesIO(), format=kind, metadata=UNDATED[kind])
        return file.getvalue()

    def _draw_lines(self, axes: "Axes") -> None:
        for line in self.lines:
            x: Any = [self._text(each) if isinstance(each, str) else each for each in line.x]
            dots: Any = {"marker": "o" if len(x) <= 20 else "", "ms": 7 if len(x) == 1 else 3}
            axes.plot(x, line.y, c=_colour(line), ls=line.style, **dots, clip_on=False)
            if any(line.deviations):
                pairs = list(zip(line.y, line.deviations, strict=True))
                low, high = [y - d for y, d in pairs], [y + d for y, d in pairs]
                axes.fill_between(x, low, high, color=_colour(line), alpha=0.2, lw=4 * (len(x) < 2))

    def _draw_axes(self, axes: "Axes") -> None:
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        axes.set(xlabel=self._text(self.x_label), ylabel=self._text(self.y_label))
        low, high = axes.get_ylim()
        axes.set_ylim(*((0, min(1, high * 1.1)) if self.percent else (min(0, low), high)))
        for letter in self.percent:
            getattr(axes, f"{letter}axis").set_major_formatter(PercentFormatter(1))
        if "x" in self.percent:
            axes.set_xlim(0, 1)
        if rows := {x for line in self.lines for x in line.x if isinstance(x, str)}:
            crowded = len(rows) * max(map(len, rows)) > LONGEST_NAME
            axes.tick_params("x", labelrotation=90 * crowded, labelsize=8)
        else:
            whole = self.x_label == "epoch"
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=whole, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)

    def _legend(self) -> tuple[list[Any], list[str]]:
        from matplotlib.lines import Line2D
        from matplotlib.patches import Patch

        named = [line for line in self.lines if line.name]
        entries: list[tuple[Any, str]] = [
            (Line2D([], [], c=_colour(line), lw=3), str(line.name)) for line in named
        ]
        used = {line.style for line in self.lines}
        entries += [
            (Line2D([], [], c="black", ls=style), meaning)
            for style, meaning in self.styles.items()
            if style in used
        ]
        if any(any(line.deviations) for line in self.lines):
            entries.append((Patch(color="black", alpha=0.2, lw=0), BAND))
        return [handle for handle, _ in entries], [self._text(name) for _, name in entries]

    def _text(self, text: str) -> str:
        text = one_line(text)
        if self.maths and FORMULA.search(text) and _can_typeset(text):
            return text
        short = text if len(text) <= LONGEST_NAME else f"…{text[1 - LONGEST_NAME :]}"
        return short.replace("$", r"\$")


def _colour(line: Line) -> str:
    return COLOURS[line.colour % len(COLOURS)]


def _can_typeset(text: str) -> bool:
    """A formula may use a macro that only the user's own document defines."""
    from matplotlib.mathtext import MathTextParser

    try:
        return bool(MathTextParser("path").parse(text))
    except ValueError:
        return False
