"""Draw the records of time_to_robustness.py: plot_time.py RECORDS.jsonl PICTURE.svg"""

import json
import sys
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def main(records, picture):
    rows = [json.loads(line) for line in Path(records).read_text().splitlines()]
    sets = list(dict.fromkeys(row["data"] for row in rows))
    figure = Figure(figsize=(4.5 * len(sets), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
        for method, group in groupby((r for r in rows if r["data"] == name), lambda r: r["method"]):
            points = [(row["seconds"], 100 * row["robust"]) for row in group]
            axes.plot(
                *zip(*points, strict=True), "s" if method == "baseline" else "o-", label=method
            )
        axes.set(
            title=name, xscale="log", xlabel="seconds of training", ylabel="robust accuracy, %"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xticks([20, 50, 100, 200, 500])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
