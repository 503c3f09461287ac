"""The standard suite under L1, beside AutoAttack's L1 version, on the cases of verdict.py.

A case is NAME:EPS. By default only its two APGD stages run, without fab-t and square, so the
whole of AutoAttack costs more than the table says.
"""

from pathlib import Path

import torch
from common import arguments, table, timed
from pyautoattack import AutoAttack
from verdict import open_case

import unshaken


class Counted(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.passes = model, 0

    def forward(self, images):
        logits = self.model(images)
        self.passes += len(images) * (1 + logits.requires_grad)
        return logits


def reference(model, images, labels, eps, stages, file):
    """Kept in a file, since it takes so much longer."""
    if not file.exists():
        attack = AutoAttack(
            counted := Counted(model).eval(), norm="L1", eps=eps, seed=0, device="cpu"
        )
        attack.attacks_to_run = stages
        (points, _), seconds = timed(
            attack.run_standard_evaluation, images, labels, batch_size=len(labels)
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save((model(points).argmax(1) == labels, counted.passes, seconds), file)
    return torch.load(file)


def main():
    places = {
        "reference": Path("reference"),
        "work": Path("runs/verdict"),
        "photos": Path("photos"),
    }
    args = arguments(
        __doc__, cases=["cifar10-pgd:3"], stages=["apgd-ce", "apgd-t"], images=100, **places
    )
    row = table("Case", "Theirs", "Ours", "Missed", "Times fewer passes", "Times faster")
    for name, eps in (each.split(":") for each in args.cases):
        case = open_case(name, args)
        data = case.images[: args.images], case.labels[: args.images]
        file = args.work / f"l1-{name}-{eps}-{args.images}-{'-'.join(args.stages)}.pt"
        theirs, passes, seconds = reference(case.model, *data, float(eps), args.stages, file)
        ours = unshaken.evaluate(case.model, data, eps=eps, norm="l1", progress=False)
        counts = (int(each.sum()) for each in (theirs, ours.robust, ours.robust & ~theirs))
        row(
            f"{name} at {eps}",
            *counts,
            f"{passes / ours.passes:.0f}",
            f"{seconds / ours.seconds:.0f}",
        )


if __name__ == "__main__":
    main()
