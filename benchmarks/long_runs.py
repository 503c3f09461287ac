"""What `fast` delivers from many epochs on few images, with and without its guard on overfitting.

A narrow ResNet-18 on a tenth of CIFAR-10 stands in for the full one in minutes on a GPU.
"""

from common import BUDGETS, arguments, load, table

import unshaken

ARMS = {
    "unguarded": {"method": unshaken.method("fast", guard=None)},
    "guarded": {},
    "silu": {"activation": "silu"},
}


def main():
    sizes = {"training": 5000, "epochs": 48, "images": 2000}
    args = arguments(__doc__, model="resnet18-x0.25", arms=[*ARMS], seed=1, **sizes)
    images, labels = load(args.data, "cifar10", "train")
    training, val = (
        (images[rows], labels[rows]) for rows in (slice(args.training), slice(-1000, None))
    )
    test, eps = load(args.data, "cifar10", "test", args.images), BUDGETS["cifar10"]
    options = {"val": val, "eps": eps, "epochs": args.epochs, "seed": args.seed, "progress": False}
    row = table("Run", "Best epoch", "Clean", "Robust")
    for arm in args.arms:
        run = unshaken.train(args.model, training, **options, **ARMS[arm])
        result = unshaken.evaluate(run.model, test, eps=eps, progress=False)
        scores = result.clean_accuracy, result.robust_accuracy
        row(arm, run.best_epoch, *(f"{100 * score:.1f}" for score in scores))


if __name__ == "__main__":
    main()
