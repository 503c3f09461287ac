"""What `unshaken train --minutes N` delivers with its defaults, judged by the standard suite.

The yardstick T is one epoch of the usual recipe: a plain float32 PGD-10 loop on ResNet-18, timed
on a few steps. --shares are shares of T, and --minutes are more lengths to try. --plain also
trains quick-resnet-32 in that plain loop, for this many epochs. --limit takes fewer training
images, and --images fewer test images.
"""

import json
from pathlib import Path

import peers
from common import BUDGETS, arguments, load, table, timed

import unshaken
from unshaken import models

TIMED_STEPS, PLAIN_NETWORK = 2, "quick-resnet-32"


def yardstick_minutes(images, labels, eps):
    model, count = models.build("resnet18", images.shape[1:], 10), TIMED_STEPS * peers.BATCH_SIZE
    peers.plain_loop(model, images[:8], labels[:8], eps, epochs=1)
    _, seconds = timed(peers.plain_loop, model, images[:count], labels[:count], eps, epochs=1)
    return seconds * len(labels) / count / 60


def main():
    args = arguments(
        __doc__,
        **{"set": "cifar10", "shares": [0.1], "minutes": [1.0, 3.0], "limit": 0, "seed": 0},
        **{"plain": 0, "images": 0},
        **{"work": Path("runs/minutes"), "json": Path("runs/minutes.jsonl")},
    )
    file, eps, lengths = args.data / f"{args.set}.npz", BUDGETS[args.set], args.minutes
    whole = yardstick_minutes(*load(args.data, args.set, "train"), eps) if args.shares else None
    if whole:
        print(f"T is {whole:.0f} minutes.\n", flush=True)
        lengths = [*(round(share * whole, 1) for share in args.shares), *lengths]
    args.json.parent.mkdir(parents=True, exist_ok=True)
    row = table("Minutes", "Network", "Epochs", "Clean", "Robust", "The verdict's seconds")

    def note(method, minutes, network, epochs, result):
        scores = {"clean": result.clean_accuracy, "robust": result.robust_accuracy}
        cells = (f"{100 * score:.1f}" for score in scores.values())
        row(minutes, network, epochs, *cells, f"{result.seconds:.0f}")
        with args.json.open("a") as records:
            record = {"data": args.set, "method": method, "seconds": 60 * minutes, "T": whole}
            print(json.dumps(record | scores), file=records)

    for minutes in lengths:
        out = args.work / f"{args.set}-{args.limit or 'all'}-{minutes:g}-{args.seed}"
        options = {"minutes": minutes, "limit": args.limit or None, "seed": args.seed}
        run = unshaken.train(data=file, eps=eps, out=out, progress=False, **options)
        result = unshaken.evaluate(out, limit=args.images or None, progress=False)
        note("fast", minutes, run.config.model, len(run.history), result)
    if args.plain:
        images, labels = load(args.data, args.set, "train")
        model = models.build(PLAIN_NETWORK, images.shape[1:], 10)
        _, seconds = timed(peers.plain_loop, model, images, labels, eps, args.plain)
        result = unshaken.evaluate(model, file, eps=eps, limit=args.images or None, progress=False)
        note("plain", round(seconds / 60, 1), f"{PLAIN_NETWORK}, plain loop", args.plain, result)


if __name__ == "__main__":
    main()
