"""Time `at` beside a plain PGD-10 loop, a torchattacks loop and ART's trainer.

All train the same network for one epoch on the same images. Only `at` also validates, on the
usual 2% of that many images.
"""

import copy
from functools import partial

import peers
from common import BUDGETS, arguments, fastest_of, load, table

import unshaken
from unshaken import models

PEERS = {
    "plain loop": peers.plain_loop,
    "torchattacks": peers.torchattacks_loop,
    "ART": peers.art_trainer,
}


def ours(model, images, labels, eps, epochs, precision):
    few = max(2, len(labels) // 50)
    options = {"eps": eps, "epochs": epochs, "augment": "none", "precision": precision}
    val = images[:few], labels[:few]
    unshaken.train(model, (images, labels), method="at", val=val, progress=False, **options)


def main():
    args = arguments(__doc__, model="small-cnn", images=3840, repeats=2)
    trainers = PEERS | {f"at, {p}": partial(ours, precision=p) for p in ("float32", "auto")}
    row = table("Data", "Trainer", "Images a second", "Speed against the fastest peer")
    for name in ["fashion-mnist", "cifar10"] if args.data else ["sample"]:
        images, labels = load(args.data, name, "train", args.images)
        model, eps = models.build(args.model, images.shape[1:], 10), BUDGETS.get(name, 0.1)

        def run(trainer, count, model=model, images=images, labels=labels, eps=eps):
            trainer(copy.deepcopy(model), images[:count], labels[:count], eps, 1)

        fastest_of(1, {key: partial(run, each, 32) for key, each in trainers.items()})  # imports
        seconds = fastest_of(args.repeats, {k: partial(run, t, None) for k, t in trainers.items()})
        best_peer = min(seconds[peer] for peer in PEERS)
        for trainer, time in seconds.items():
            row(name, trainer, f"{len(labels) / time:,.0f}", f"{best_peer / time:.2f}")


if __name__ == "__main__":
    main()
