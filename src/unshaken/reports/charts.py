"""Which charts a report shows, for one entry or for several."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unshaken.methods.diagnostics import BIN_STARTS, BIN_WIDTH
from unshaken.reports.entries import Entry
from unshaken.reports.plots import Chart, Line

History = Sequence[Mapping[str, float]]

CURVE_STEPS = 200
VALIDATION = {
    "val_clean_accuracy": "clean",
    "val_robust_accuracy": "robust (quick attack)",
    "live_val_clean_accuracy": "clean, live weights",
    "live_val_robust_accuracy": "robust, live weights",
}


def verdict_charts(entries: Sequence[Entry]) -> Iterator[Chart]:
    evaluated = [(colour, e.name, e.verdict) for colour, e in enumerate(entries) if e.verdict]
    if len(evaluated) > 1:
        points = [
            Line(n, [v["clean_accuracy"]], [v["robust_accuracy"]], c) for c, n, v in evaluated
        ]
        yield Chart("Robust against clean accuracy", "clean accuracy", points, "xy")
    if curves := [_budget_curve(name, verdict, colour) for colour, name, verdict in evaluated]:
        sparse = any(curve.style == "dotted" for curve in curves)
        label = "eps (on a dotted line, only the dots are measured)" if sparse else "eps"
        yield Chart("Robustness against the budget", label, curves)


def _budget_curve(name: str, verdict: Mapping[str, Any], colour: int) -> Line:
    if radii := verdict.get("radius"):
        broken = sorted(radius for radius in radii if radius is not None)
        budgets = [verdict["eps"] * step / CURVE_STEPS for step in range(CURVE_STEPS + 1)]
        shares = [1 - bisect_right(broken, eps) / len(radii) for eps in budgets[:-1]]
        return Line(name, budgets, [*shares, verdict["robust_accuracy"]], colour)
    known = {0.0: verdict["clean_accuracy"]}
    known |= {point["eps"]: point["robust_accuracy"] for point in verdict["curve"]}
    return Line(name, [*known], [*known.values()], colour, "dotted")


def training_charts(entries: Sequence[Entry]) -> Iterator[Chart]:
    runs = [(colour, entry) for colour, entry in enumerate(entries) if entry.history]
    if not runs:
        return

    def each(key: str, x: str = "epoch") -> list[Line]:
        return [line(entry.name, entry.history, key, colour, x) for colour, entry in runs]

    if len(runs) == 1:
        history = runs[0][1].history
        shown = [(key, name) for key, name in VALIDATION.items() if key in history[0]]
        lines = [line(name, history, key, colour) for colour, (key, name) in enumerate(shown)]
        yield Chart("Accuracy on validation images", "epoch", lines)
    else:
        yield Chart("Clean accuracy on validation images", "epoch", each("val_clean_accuracy"))
    timed = each("val_robust_accuracy", "seconds")
    yield Chart("Validation robustness against time", "seconds", timed)
    yield Chart("Training loss", "epoch", each("loss"), percent="")
    yield Chart("True-class probability in training", "epoch", each("true_class_probability"))
    if len(runs) == 1:
        yield loss_ranges("Training examples by their loss", runs[0][1].history, "share")
    else:
        yield Chart("Training examples with a loss below 0.5", "epoch", each("loss_0.0_share"))


def loss_ranges(title: str, history: History, kind: str) -> Chart:
    """Chart, per range of the loss, the examples' `share` or mean true-class `probability`."""
    lines = []
    for colour, start in enumerate(BIN_STARTS):
        name = (
            f"{start:g} to {start + BIN_WIDTH:g}" if start < BIN_STARTS[-1] else f"from {start:g}"
        )
        lines.append(line(name, history, f"loss_{start:.1f}_{kind}", colour))
    return Chart(title, "epoch", lines)


def line(name: str | None, history: History, key: str, colour: int, x: str = "epoch") -> Line:
    rows = [row for row in history if key in row]
    return Line(name, [row[x] for row in rows], [row[key] for row in rows], colour)
