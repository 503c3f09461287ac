"""Line charts as SVG."""

import io
from collections.abc import Mapping, Sequence

COLOURS = ("#2563eb", "#dc2626", "#93b4f5", "#f0a0a0")
STYLE = {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}


def line_chart(
    x: Sequence[float], x_label: str, lines: Mapping[str, Sequence[float]], percent: bool
) -> bytes:
    # Slow to import, and most commands draw nothing.
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 2.9))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.8))
        for (name, values), colour in zip(lines.items(), COLOURS, strict=False):
            axes.plot(x, values, marker="o" if len(x) <= 20 else "", ms=3, c=colour, label=name)
        axes.set_xlabel(x_label)
        axes.set_ylim(0, 1.02 if percent else None)
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_label == "epoch", min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        if len(lines) > 1:
            axes.legend(frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
