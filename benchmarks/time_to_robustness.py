"""How much robustness `fast` reaches in a share of the time of a plain PGD-10 loop.

The baseline is `peers.plain_loop`, with --augment. Our methods use their own defaults.
Every model is judged by the standard suite on the first test images.
Times cover the whole call to `train`, validation included.
"""

import copy
import json
from pathlib import Path

import peers
import torch
import zoo
from common import BUDGETS, arguments, load, table, timed

import unshaken
from unshaken import models
from unshaken.data.augment import AUGMENTATIONS, DRAWS

NETWORKS = {
    "small-cnn": lambda shape: models.build("small-cnn", shape, 10),
    "strided": zoo.strided,
    "pooled": zoo.pooled,
    "residual": zoo.residual,
}


def trials(args, model, training, eps):
    """Each trained model with its method's name and its time."""

    def augment(images):
        return AUGMENTATIONS[args.augment](images, torch.rand(len(images), DRAWS))

    model_copy = copy.deepcopy(model)
    baseline, whole = timed(
        peers.plain_loop, model_copy, *training, eps, args.epochs, augment=augment
    )
    yield "baseline", baseline, whole
    budgets = [("fast", share) for share in args.shares] + [(name, 0.1) for name in args.rivals]
    for method, share in budgets:
        options = {"eps": eps, "seed": torch.initial_seed()}
        options |= {"method": method, "minutes": share * whole / 60, "progress": False}
        run, seconds = timed(unshaken.train, model, training, **options)
        yield method, run.model, seconds


def main():
    args = arguments(
        __doc__,
        **{"sets": ["fashion-mnist", "cifar10"], "network": "small-cnn", "seeds": [0]},
        **{"epochs": 5, "augment": "none", "shares": [0.05, 0.1, 1.0], "rivals": ["n-fgsm"]},
        **{"images": 3000, "json": Path("runs/time_to_robustness.jsonl")},
    )
    args.json.parent.mkdir(parents=True, exist_ok=True)
    row = table("Data", "Seed", "Method", "Seconds", "Share of the baseline's", "Clean", "Robust")
    for name in args.sets:
        training, test = load(args.data, name, "train"), load(args.data, name, "test", args.images)
        for seed in args.seeds:
            torch.manual_seed(seed)
            model, whole = NETWORKS[args.network](training[0].shape[1:]), None
            for method, trained, seconds in trials(args, model, training, BUDGETS[name]):
                whole = whole or seconds
                result = unshaken.evaluate(trained, test, eps=BUDGETS[name], progress=False)
                scores = {"clean": result.clean_accuracy, "robust": result.robust_accuracy}
                cells = (f"{100 * score:.1f}" for score in scores.values())
                row(name, seed, method, f"{seconds:.0f}", f"{seconds / whole:.3f}", *cells)
                record = {"data": name, "network": args.network, "method": method, "seed": seed}
                with args.json.open("a") as file:
                    print(json.dumps(record | scores | {"seconds": seconds}), file=file)


if __name__ == "__main__":
    main()
