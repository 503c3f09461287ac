"""Draw line charts as SVG."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from unshaken.reports.tables import one_line

COLOURS = (
    *("#2563eb", "#dc2626", "#059669", "#d97706", "#7c3aed", "#0891b2"),
    *("#db2777", "#65a30d", "#78350f", "#475569", "#111827"),
)
STYLE = {
    **{"font.size": 10, "font.family": "sans-serif", "svg.fonttype": "none", "svg.hashsalt": ""},
    "text.parse_math": False,  # a name with two dollar signs is no formula
}
LONGEST_NAME = 30


@dataclass(frozen=True)
class Line:
    """One series of a chart. It appears in the legend if it has a name."""

    name: str | None
    x: Sequence[float] | Sequence[str]
    y: Sequence[float]
    colour: int = 0
    style: Literal["solid", "dashed", "dotted"] = "solid"


@dataclass(frozen=True)
class Chart:
    """A line chart. `percent` names the axes that show fractions as percentages."""

    title: str
    x_label: str
    lines: Sequence[Line]
    percent: Literal["", "y", "xy"] = "y"

    def as_svg(self) -> bytes:
        # matplotlib is slow to import, and most commands draw nothing.
        from matplotlib import rc_context
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        names = [line.name for line in self.lines if line.name]
        legend = 0.2 * ((len(names) + 1) // 2) if len(names) > 1 else 0
        # The browser draws the text, so letters that matplotlib's own font lacks do no harm.
        with rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(4.4, height := 2.8 + legend))
            axes = figure.add_axes((0.13, (0.5 + legend) / height, 0.83, 2.2 / height))
            named = []
            for line in self.lines:
                (drawn,) = axes.plot(
                    line.x,
                    line.y,
                    c=COLOURS[line.colour % len(COLOURS)],
                    ls=line.style,
                    marker="o" if len(line.x) <= 20 else "",
                    ms=7 if len(line.x) == 1 else 3,
                    clip_on=False,
                )
                named += [drawn] if line.name else []
            axes.set_xlabel(self.x_label)
            axes.set_ylim(
                min(0, axes.get_ylim()[0]) if not self.percent else 0,
                min(1, axes.get_ylim()[1] * 1.1) if self.percent else None,
            )
            for letter in self.percent:
                getattr(axes, f"{letter}axis").set_major_formatter(PercentFormatter(1))
            if "x" in self.percent:
                axes.set_xlim(0, 1)
            if not any(isinstance(x, str) for line in self.lines for x in line.x):
                axes.xaxis.set_major_locator(
                    MaxNLocator(5, integer=self.x_label == "epoch", min_n_ticks=1)
                )
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
            if legend:
                labels = [*map(_short, names)]
                figure.legend(named, labels, loc="lower center", ncols=2, frameon=False, fontsize=8)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return svg.getvalue()


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= LONGEST_NAME else f"…{name[1 - LONGEST_NAME :]}"
