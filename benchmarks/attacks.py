"""Our PGD, Square and APGD beside those of torchattacks and pyautoattack, at equal budgets."""

from functools import partial

import torch
import torchattacks
from common import arguments, load, table, timed
from pyautoattack import AutoAttack

import unshaken

QUERIES = 1000


def reference(stage, model, images, labels, norm, eps):
    package = AutoAttack(model, attacks=[stage], norm=norm, eps=eps, seed=0, version="custom")
    package.apgd.n_restarts, package.square.n_queries = 1, QUERIES
    return package.run_standard_evaluation(images, labels)[0]


def contests(model, norm, eps):
    """For each attack: our options, and the peers by name."""
    pgd = torchattacks.PGD if norm == "Linf" else torchattacks.PGDL2
    square = torchattacks.Square(model, norm, eps, n_queries=QUERIES)
    theirs = {
        stage: {"pyautoattack": partial(reference, stage, model, norm=norm, eps=eps)}
        for stage in ("apgd-ce", "square")
    }
    yield "pgd", {"steps": 20}, {"torchattacks": pgd(model, eps, eps / 4, steps=20)}
    yield "apgd", {"steps": 100}, theirs["apgd-ce"]
    yield "square", {"steps": QUERIES}, theirs["square"] | {"torchattacks": square}


def main():
    args = arguments(__doc__, images=200)
    model = unshaken.train(epochs=2, progress=False).model
    images, labels = load(None, "sample", "test", args.images)
    row = table("Threat", "Attack", "Peer", "Survivors, peer", "Survivors, ours", "Speed-up")

    def survivors(attack, repeats):
        tries = (timed(attack, images, labels) for _ in range(repeats))
        points, seconds = min(tries, key=lambda result: result[1])
        with torch.no_grad():
            right = (model(points).argmax(1) == labels) & (model(images).argmax(1) == labels)
        return int(right.sum()), seconds

    for norm, eps in ("Linf", 0.1), ("L2", 1.5):
        for name, options, peers in contests(model, norm, eps):
            mine = partial(unshaken.attack, model, name=name, eps=eps, norm=norm, **options)
            ours, our_seconds = survivors(mine, repeats := 4 if name == "pgd" else 1)
            for peer, attack in peers.items():
                theirs, seconds = survivors(attack, repeats)
                row(
                    f"{norm} {eps}", f"`{name}`", peer, theirs, ours, f"{seconds / our_seconds:.2f}"
                )


if __name__ == "__main__":
    main()
