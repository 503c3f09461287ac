"""The standard suite beside pyautoattack's standard version, on the same images.

A case is one of zoo.py's models, or a published one from the folder given as --reference.
With --reuse 1, AutoAttack's verdicts and times come from the last run's files in --work.
With --batching gpu, the suite searches as it does on a GPU, on a CPU that has bfloat16.
"""

import json
import sys
from pathlib import Path

import torch
import zoo
from common import arguments, table, timed
from pyautoattack import AutoAttack

import unshaken
from unshaken.evaluation import batching

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from toys import PassCounter


def autoattack(case, counter):
    package = AutoAttack(case.model, norm=case.norm.capitalize(), eps=case.eps, seed=0)
    classes = case.model(case.images[:1]).shape[1]
    package.apgd_targeted.n_target_classes = package.fab.n_target_classes = min(9, classes - 1)
    if classes < 4:  # its targeted loss needs four
        package.attacks_to_run.remove("apgd-t")
    before = counter.total
    (points, _), seconds = timed(package.run_standard_evaluation, case.images, case.labels)
    passes = counter.total - before
    robust = case.model(points).argmax(1) == case.labels
    return {"robust": robust.tolist(), "passes": passes, "seconds": seconds}


def standard(case, counter, seed):
    before, options = counter.total, {"eps": case.eps, "norm": case.norm, "progress": False}
    data = case.images, case.labels
    result, seconds = timed(unshaken.evaluate, case.model, data, seed=seed, **options)
    return result, counter.total - before, seconds


def open_case(name, args):
    if name in zoo.RECIPES:
        return zoo.own_case(name, args.data, args.work, args.images)
    sys.path.insert(0, str(args.reference))
    import cases

    return cases.load(name, args.data)


def main():
    places = {"reference": Path("reference"), "work": Path("runs/verdict")}
    args = arguments(
        __doc__,
        cases=[*zoo.RECIPES],
        seeds=[0, 1, 2],
        images=300,
        reuse=0,
        batching="cpu",
        **places,
    )
    batching.BY_DEVICE["cpu"] = {"cpu": batching.ON_CPU, "gpu": batching.ON_GPU}[args.batching]
    args.work.mkdir(parents=True, exist_ok=True)
    row = table(
        *("Case", "Images", "AutoAttack", "Ours", "Missed"),
        *("Times fewer passes", "Times faster", "Misleading"),
    )
    for name in args.cases:
        case, record = open_case(name, args), args.work / f"{name}.json"
        counter = PassCounter(case.model)
        if not (args.reuse and record.exists()):
            record.write_text(json.dumps(autoattack(case, counter)))
        theirs = json.loads(record.read_text())
        broken = ~torch.tensor(theirs["robust"])
        if not args.seeds:
            continue
        results, passes, seconds = zip(
            *(standard(case, counter, s) for s in args.seeds), strict=True
        )
        flagged = sum(any("Misleading" in text for text in r.findings) for r in results)
        row(
            *(name, len(broken), int((~broken).sum())),
            ", ".join(str(int(result.robust.sum())) for result in results),
            ", ".join(str(int((result.robust & broken).sum())) for result in results),
            f"{theirs['passes'] / max(passes):.0f} to {theirs['passes'] / min(passes):.0f}",
            f"{theirs['seconds'] / max(seconds):.0f} to {theirs['seconds'] / min(seconds):.0f}",
            f"{flagged} of {len(results)}",
        )


if __name__ == "__main__":
    main()
