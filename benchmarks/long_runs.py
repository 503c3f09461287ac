"""What `fast` delivers from many epochs on few images, with and without its guard on overfitting.

A small network on a part of the data stands in for a large one in minutes on a GPU.
"""

from common import BUDGETS, arguments, load, table

import unshaken

ARMS = {
    "unguarded": {"method": unshaken.method("fast", guard=None)},
    "guarded": {},
    "silu": {"activation": "silu"},
}


def main():
    sizes = {"training": 5000, "epochs": 32, "images": 10_000}
    arms = ["unguarded", "guarded"]
    args = arguments(__doc__, set="cifar10", model="quick-resnet-24", arms=arms, seed=1, **sizes)
    images, labels = load(args.data, args.set, "train")
    training, val = (
        (images[rows], labels[rows]) for rows in (slice(args.training), slice(-1000, None))
    )
    test, eps = load(args.data, args.set, "test", args.images), BUDGETS[args.set]
    options = {"val": val, "eps": eps, "epochs": args.epochs, "seed": args.seed, "progress": False}
    row = table("Run", "Best epoch", "Clean", "Robust")
    for arm in args.arms:
        run = unshaken.train(args.model, training, **options, **ARMS[arm])
        result = unshaken.evaluate(run.model, test, eps=eps, progress=False)
        scores = result.clean_accuracy, result.robust_accuracy
        row(arm, run.best_epoch, *(f"{100 * score:.1f}" for score in scores))


if __name__ == "__main__":
    main()
