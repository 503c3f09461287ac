"""Which charts a report shows, for one entry or for several."""

import statistics
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy

from unshaken.methods.diagnostics import BIN_STARTS, BIN_WIDTH
from unshaken.reports.entries import Entry
from unshaken.reports.plots import Chart, Line
from unshaken.reports.seeds import Group

History = Sequence[Mapping[str, float]]

CURVE_STEPS = 200
VALIDATION = {
    "val_clean_accuracy": "clean",
    "val_robust_accuracy": "robust (quick attack)",
    "live_val_clean_accuracy": "clean, live weights",
    "live_val_robust_accuracy": "robust, live weights",
}
MEASURED = "only the dots are measured"


def verdict_charts(entries: Sequence[Entry]) -> Iterator[Chart]:
    evaluated = [(colour, e.name, e.verdict) for colour, e in enumerate(entries) if e.verdict]
    if len(evaluated) > 1:
        points = [
            Line(n, [v["clean_accuracy"]], [v["robust_accuracy"]], c) for c, n, v in evaluated
        ]
        labels = "clean accuracy", "robust accuracy"
        yield Chart("Robust against clean accuracy", *labels, points, "xy")
    if curves := [_budget_curve(name, verdict, colour) for colour, name, verdict in evaluated]:
        labels = "eps", "robust accuracy"
        yield Chart("Robustness against the budget", *labels, curves, styles={"dotted": MEASURED})


def _budget_curve(name: str, verdict: Mapping[str, Any], colour: int) -> Line:
    if radii := verdict.get("radius"):
        broken = sorted(radius for radius in radii if radius is not None)
        budgets = [verdict["eps"] * step / CURVE_STEPS for step in range(CURVE_STEPS + 1)]
        shares = [1 - bisect_right(broken, eps) / len(radii) for eps in budgets[:-1]]
        return Line(name, budgets, [*shares, verdict["robust_accuracy"]], colour)
    known = {0.0: verdict["clean_accuracy"]}
    known |= {point["eps"]: point["robust_accuracy"] for point in verdict["curve"]}
    return Line(name, [*known], [*known.values()], colour, "dotted")


def training_charts(groups: Sequence[Group]) -> Iterator[Chart]:
    runs = [
        (colour, group.name, histories)
        for colour, group in enumerate(groups)
        if (histories := [entry.history for entry in group.entries if entry.history])
    ]
    if not runs:
        return

    def each(key: str, x: str = "epoch") -> list[Line]:
        return [line(name, histories, key, colour, x) for colour, name, histories in runs]

    if len(runs) == 1:
        shown = [(key, name) for key, name in VALIDATION.items() if key in runs[0][2][0][0]]
        lines = [line(name, runs[0][2], key, colour) for colour, (key, name) in enumerate(shown)]
        yield Chart("Accuracy on validation images", "epoch", "accuracy", lines)
    else:
        lines = each("val_clean_accuracy")
        yield Chart("Clean accuracy on validation images", "epoch", "clean accuracy", lines)
    lines = each("val_robust_accuracy", "seconds")
    yield Chart("Validation robustness against time", "seconds", "robust accuracy", lines)
    yield Chart("Training loss", "epoch", "loss", each("loss"), percent="")
    lines = each("true_class_probability")
    yield Chart("True-class probability in training", "epoch", "mean probability", lines)
    if len(runs) == 1:
        yield loss_ranges("Training examples by their loss", runs[0][2], "share")
    else:
        lines = each("loss_0.0_share")
        yield Chart("Training examples with a loss below 0.5", "epoch", "share", lines)


def loss_ranges(title: str, histories: Sequence[History], kind: str) -> Chart:
    """Chart, per range of the loss, the examples' `share` or mean true-class `probability`."""
    lines = []
    for colour, start in enumerate(BIN_STARTS):
        name = (
            f"{start:g} to {start + BIN_WIDTH:g}" if start < BIN_STARTS[-1] else f"from {start:g}"
        )
        lines.append(line(f"loss {name}", histories, f"loss_{start:.1f}_{kind}", colour))
    return Chart(title, "epoch", kind, lines)


def line(
    name: str | None, histories: Sequence[History], key: str, colour: int, x: str = "epoch"
) -> Line:
    """Average a metric over the seeds, for as many epochs as all of them have."""
    epochs = [[row for row in rows if key in row] for rows in zip(*histories, strict=False)]
    places, values = ([[row[k] for row in rows] for rows in epochs if rows] for k in (x, key))
    xs, ys = ([*map(statistics.fmean, each)] for each in (places, values))
    return Line(name, xs, ys, colour, deviations=[*map(deviation, values)])


def deviation(values: Sequence[float]) -> float:
    return float(numpy.std(values, ddof=1)) if len(values) > 1 else 0.0
