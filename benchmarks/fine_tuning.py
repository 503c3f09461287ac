"""Fine-tune a pretrained network with the defaults, and at multiples of the default learning rate.

--pictures is a folder of photos, or any other data that `train` takes. --limit takes fewer training
images, and --images fewer test images. The verdict is that of the standard suite.
"""

import tempfile
from pathlib import Path

from common import arguments, table, timed

import unshaken


def main():
    args = arguments(
        __doc__,
        **{"pictures": Path("photos"), "model": "timm:resnet18.a1_in1k", "eps": "4/255"},
        **{"size": 224, "epochs": 24, "factors": [0.5], "seeds": [0], "limit": 0, "images": 0},
    )
    options = {"eps": args.eps, "image_size": args.size, "epochs": args.epochs}
    options |= {"limit": args.limit or None, "progress": False}
    row = table("Seed", "Learning rate", "Seconds", "Clean", "Robust")

    def trial(seed, lr):
        with tempfile.TemporaryDirectory() as out:
            run, seconds = timed(
                unshaken.train, args.model, args.pictures, seed=seed, lr=lr, out=out, **options
            )
            result = unshaken.evaluate(out, limit=args.images or None, progress=False)
        scores = (f"{100 * score:.1f}" for score in (result.clean_accuracy, result.robust_accuracy))
        row(seed, f"{run.config.lr:.2g}", f"{seconds:.0f}", *scores)
        return run.config.lr

    for seed in args.seeds:
        default = trial(seed, None)
        for factor in args.factors:
            trial(seed, factor * default)


if __name__ == "__main__":
    main()
