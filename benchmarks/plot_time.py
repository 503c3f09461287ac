"""Draw the CIFAR-10 records of minutes.py: plot_time.py RECORDS.jsonl PICTURE.svg"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

MEASURED = {"fast": ("o-", "unshaken train --minutes N"), "plain": ("s", "a plain PGD-10 loop")}
# ResNet-18 under AutoAttack, with its arithmetic as a multiple of T: Wong et al. (2020), whose
# epochs take 5 passes where PGD-10 takes 23, and Rice et al. (2020) up to their best epoch.
PUBLISHED = {"FBF": (30 * 5 / 23, 43), "PGD-10": (100, 48)}


def main(records, picture):
    rows = [json.loads(line) for line in Path(records).read_text().splitlines()]
    rows = sorted((row for row in rows if row["data"] == "cifar10"), key=lambda row: row["seconds"])
    axes = (figure := Figure(figsize=(6.4, 3.4), layout="constrained")).add_subplot()
    for method, (style, label) in MEASURED.items():
        own = [row for row in rows if row["method"] == method]
        axes.plot(
            [r["seconds"] / 60 for r in own], [100 * r["robust"] for r in own], style, label=label
        )
    whole = next(row["T"] for row in rows if row["T"])
    points = {name: (cost * whole, robust) for name, (cost, robust) in PUBLISHED.items()}
    label = "published ResNet-18s, at the plain loop's speed"
    axes.plot(*zip(*points.values(), strict=True), "D", color="grey", label=label)
    for name, point in points.items():
        axes.annotate(
            name, point, xytext=(-8, 0), textcoords="offset points", ha="right", va="center"
        )
    axes.set(xscale="log", xlabel="training time on one CPU core", ylabel="robust accuracy, %")
    axes.set_title("CIFAR-10 at 8/255")
    axes.set_xticks([1, 10, 60, 1440, 14400], ["1 min", "10 min", "1 h", "1 day", "10 days"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
