"""What extra images and a teacher add to a small part of CIFAR-10, at an equal number of steps.

The extra images are other training images of CIFAR-10. --teacher is any robust model, such as the
longest run of minutes.py.
"""

from common import BUDGETS, arguments, load, table, timed

import unshaken

EXTRA_SHARE, HELD_OUT = 0.7, 300


def main():
    args = arguments(
        __doc__, teacher="", model="quick-resnet-24", images=2000, epochs=30, tested=3000, seed=0
    )
    images, labels = load(args.data, "cifar10", "train")
    test, eps = load(args.data, "cifar10", "test", args.tested), BUDGETS["cifar10"]
    own, val, extra = (
        (images[rows], labels[rows])
        for rows in (slice(args.images), slice(-HELD_OUT, None), slice(args.images, -HELD_OUT))
    )
    trials = {
        "alone": {},
        "extra images": {"extra": extra, "epochs": round(args.epochs * (1 - EXTRA_SHARE))},
        "a teacher": {"teacher": args.teacher},
    }
    row = table("With", "Seconds", "Clean", "Robust")
    for name, options in trials.items():
        usual = {"eps": eps, "val": val, "epochs": args.epochs, "seed": args.seed}
        run, seconds = timed(unshaken.train, args.model, own, **usual | options, progress=False)
        result = unshaken.evaluate(run.model, test, eps=eps, progress=False)
        scores = (f"{100 * score:.1f}" for score in (result.clean_accuracy, result.robust_accuracy))
        row(name, f"{seconds:.0f}", *scores)


if __name__ == "__main__":
    main()
