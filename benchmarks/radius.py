"""Each image's radius beside that of adv-lib's FMN, and a curve's cost beside one budget's.

The cases are verdict.py's. FMN takes 1,000 steps, and under Linf the better of two step sizes.
One of adv-lib's dependencies builds only with an older setuptools, so the bench extra leaves it
out. Install it with PIP_CONSTRAINT naming a file that holds `setuptools<80`.
"""

import math
from pathlib import Path

import torch
from adv_lib.attacks import fmn
from common import arguments, table, timed
from verdict import open_case

import unshaken

STEPS = 1000
LARGEST = {"linf": 0.5, "l2": 8.0}  # budgets that no image survives
FMN_SETTINGS = {"linf": (math.inf, (1, 10)), "l2": (2, (1,))}


def fmn_radii(model, images, labels, norm):
    order, sizes = FMN_SETTINGS[norm]
    runs = []
    for size in sizes:
        points, seconds = timed(fmn, model, images, labels, order, steps=STEPS, α_init=size)
        lengths = (points - images).flatten(1).norm(order, dim=1)
        runs.append((lengths.where(model(points).argmax(1) != labels, math.inf), seconds))
    return min(runs, key=lambda run: run[0].median())


def main():
    places = {
        "reference": Path("reference"),
        "work": Path("runs/verdict"),
        "photos": Path("photos"),
    }
    args = arguments(__doc__, cases=["preact12"], norms=["linf", "l2"], images=50, **places)
    cases = {name: open_case(name, args) for name in args.cases}
    row = table("Case", "Norm", "FMN's median", "Ours", "Times fewer passes", "Times faster")
    for name, case in cases.items():
        with torch.no_grad():
            right = (case.model(case.images).argmax(1) == case.labels).nonzero()[: args.images, 0]
        data = case.images[right], case.labels[right]
        for norm in args.norms:
            theirs, seconds = fmn_radii(case.model, *data, norm)
            options = {"eps": LARGEST[norm], "norm": norm, "radius": True, "progress": False}
            ours = unshaken.evaluate(case.model, data, **options)
            medians = (f"{radii.median():.5g}" for radii in (theirs, ours.radius))
            fewer = 2 * STEPS * len(right) / ours.passes
            row(name, norm, *medians, f"{fewer:.1f}", f"{seconds / ours.seconds:.1f}")

    print()
    row = table("Case", "Passes for one budget", "For six, as a multiple")
    for name, case in cases.items():
        data, options = (case.images, case.labels), {"norm": case.norm, "progress": False}
        budgets = case.eps, [case.eps * step / 6 for step in range(1, 7)]
        one, six = (unshaken.evaluate(case.model, data, eps=eps, **options) for eps in budgets)
        row(name, one.passes, f"{six.passes / one.passes:.2f}")


if __name__ == "__main__":
    main()
