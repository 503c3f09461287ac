"""The standard suite beside pyautoattack's standard version, on the same images.

A case is one of zoo.py's models, or a published one from the folder given as --reference.
NAME:COUNT takes a case's first COUNT images. AutoAttack's verdicts are recorded once, in --work.
On deep networks it takes hours, so only its two APGD stages run there, and the passes that FAB and
Square spend on each survivor are added. Its time is the bare cost of its passes, measured in this
run at the best batch size, which leaves out its own arithmetic.

With --batching gpu, the suite searches as it does on a GPU, on a CPU that has bfloat16.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import torch
import zoo
from common import arguments, table, timed
from pyautoattack import AutoAttack

import unshaken
from unshaken.acceleration.folding import Folded, foldable
from unshaken.evaluation import batching

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from toys import PassCounter

DEEP = ["resnet14", "resnet14-l2", "preact12", *zoo.REAL]
SQUARE_FORWARD, FAB_FORWARD, FAB_BACKWARD = 5000, 203, 100  # per survivor; FAB's for each target


def run_autoattack(case, apgd_only):
    # A folded copy gives the same verdicts sooner. The examples are checked on the model itself.
    (copy := Folded(case.model, foldable(case.model, case.images[:2]))).refresh()
    counter = PassCounter(copy.module.to(memory_format=torch.channels_last))
    package = AutoAttack(copy.module, norm=case.norm.capitalize(), eps=case.eps, seed=0)
    targets = min(9, case.model(case.images[:2]).shape[1] - 1)
    package.apgd_targeted.n_target_classes = package.fab.n_target_classes = targets
    if apgd_only:
        package.attacks_to_run = ["apgd-ce", "apgd-t"]
    if targets < 3:  # its targeted loss needs four classes
        package.attacks_to_run.remove("apgd-t")
    size = max(8, min(250, 2**18 // case.images[0].numel()))
    points, _ = package.run_standard_evaluation(case.images, case.labels, batch_size=size)
    with torch.no_grad():
        robust = torch.cat([case.model(each).argmax(1) for each in points.split(size)])
    record = {"forward_passes": counter.forward, "backward_passes": counter.backward}
    fate = "".join(".x"[wrong] for wrong in (robust != case.labels).tolist())
    return record | {"fate": fate, "apgd_only": apgd_only}


def autoattack(name, case, args):
    """Return which images survive AutoAttack, and its forward and backward passes."""
    if name in zoo.RECIPES or name in zoo.REAL:
        if not (path := args.work / f"{name}.json").exists():
            path.write_text(json.dumps(run_autoattack(case, apgd_only=name in DEEP)))
        record = json.loads(path.read_text())
    else:
        record = json.loads((args.reference / f"{name}.json").read_text())
        record["apgd_only"] = "square" not in record["seconds"]
    robust = torch.tensor([fate == "." for fate in record["fate"]])
    passes = torch.tensor([record["forward_passes"], record["backward_passes"]])
    if record["apgd_only"]:
        targets = min(9, case.model(case.images[:2]).shape[1] - 1)
        each = [SQUARE_FORWARD + targets * FAB_FORWARD, targets * FAB_BACKWARD]
        passes += robust.sum() * torch.tensor(each)
    return robust, passes


def bare_seconds(case, passes):
    """Return the time that these forward and backward passes take, and nothing else."""

    def forward(images):
        with torch.no_grad():
            case.model(images)

    def both(images):
        images = images.clone().requires_grad_()
        torch.autograd.grad(case.model(images).sum(), images)

    def per_image(run):
        largest = max(16, 2**20 // case.images[0].numel())
        batches = [case.images[: largest // share] for share in (1, 4, 16)]
        return min(timed(run, batch)[1] / len(batch) for batch in batches for _ in range(3))

    return float((passes[0] - passes[1]) * per_image(forward) + passes[1] * per_image(both))


def standard(case, counter, seed):
    before, options = counter.total, {"eps": case.eps, "norm": case.norm, "progress": False}
    data = case.images, case.labels
    result, seconds = timed(unshaken.evaluate, case.model, data, seed=seed, **options)
    return result, max(result.passes, counter.total - before), seconds


def open_case(name, args):
    if name in zoo.REAL:
        return zoo.REAL[name](args.data, args.work, args.photos)
    if name in zoo.RECIPES:
        return zoo.own_case(name, args.data, args.work, 1000 if name in DEEP else 300)
    sys.path.insert(0, str(args.reference))
    import cases

    return cases.load(name, args.data)


def main():
    places = {"reference": "reference", "work": "runs/verdict", "photos": "photos"}
    places = {name: Path(place) for name, place in places.items()}
    args = arguments(__doc__, cases=[*zoo.RECIPES], seeds=[0, 1, 2], batching="cpu", **places)
    batching.BY_DEVICE["cpu"] = {"cpu": batching.ON_CPU, "gpu": batching.ON_GPU}[args.batching]
    args.work.mkdir(parents=True, exist_ok=True)
    row = table(
        *("Case", "Images", "AutoAttack", "Ours", "Missed"),
        *("Times fewer passes", "Times faster", "Seconds", "Misleading"),
    )
    for name, _, count in (each.partition(":") for each in args.cases):
        case = open_case(name, args)
        robust, their_passes = autoattack(name, case, args)
        if not args.seeds:
            continue
        if count:  # nearly all of AutoAttack's passes go to the survivors
            first = slice(int(count))
            robust, their_passes = robust[first], their_passes * robust[first].sum() / robust.sum()
            case = replace(case, images=case.images[first], labels=case.labels[first])
        their_seconds, counter = bare_seconds(case, their_passes), PassCounter(case.model)
        results, passes, seconds = zip(
            *(standard(case, counter, s) for s in args.seeds), strict=True
        )
        codes = [finding.code for result in results for finding in result.findings]
        row(
            *(name, len(robust), int(robust.sum())),
            ", ".join(str(int(result.robust.sum())) for result in results),
            ", ".join(str(int((result.robust & ~robust).sum())) for result in results),
            f"{their_passes.sum() / max(passes):.0f} to {their_passes.sum() / min(passes):.0f}",
            f"{their_seconds / max(seconds):.0f} to {their_seconds / min(seconds):.0f}",
            f"{sum(seconds) / len(seconds):.1f}",
            f"{codes.count('misleading-gradients')} of {len(results)}",
        )


if __name__ == "__main__":
    main()
