"""Certificates on the cases of verdict.py, and staged smoothing beside a fixed number of samples.

The peer for smoothing is ART's, with Cohen et al.'s 100,000 samples, on a few of the images.
"""

from pathlib import Path

import numpy as np
import torch
from common import arguments, load, table, timed
from verdict import open_case

import unshaken

SIGMA, EPS, FIXED = 0.25, 0.25, 100_000


def bounds(args):
    row = table("Case", "Images", "Certified", "Robust", "Seconds for the bounds")
    for name in args.cases:
        case = open_case(name, args)
        data, threat = (case.images, case.labels), {"eps": case.eps, "norm": case.norm}
        options = {"first": args.images or None, "certify": True, "progress": False}
        result = unshaken.evaluate(case.model, data, **threat, **options)
        seconds = sum(stage["seconds"] for stage in result.stages if "bounds" in stage["name"])
        counts = (int(each.sum()) for each in (result.certified, result.robust))
        row(name, result.count, *counts, f"{seconds:.0f}")


def smoothing(args):
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    model = torch.nn.Sequential(
        *(torch.nn.Flatten(), torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    )
    threat = {"eps": EPS, "norm": "l2", "progress": False}
    training = load(args.data, "fashion-mnist", "train")
    model = unshaken.train(model, training, method="gaussian", epochs=2, **threat).model
    images, labels = load(args.data, "fashion-mnist", "test", args.smoothed)
    ours = unshaken.evaluate(model, (images, labels), suite="quick", smoothing=SIGMA, **threat)
    proven = (ours.smoothed_predictions == labels) & (ours.smoothed_radius > EPS)

    peer = PyTorchRandomizedSmoothing(
        model, torch.nn.CrossEntropyLoss(), images.shape[1:], 10, sample_size=100, scale=SIGMA
    )
    few = slice(args.fixed)
    (classes, radii), seconds = timed(peer.certify, images[few].numpy(), FIXED, batch_size=1000)
    theirs = (classes == labels[few].numpy()) & (radii > EPS)
    row = table("Certified", "Samples an image", "Ours of the few", "ART's", "Times faster")
    faster = (seconds / len(theirs)) / (ours.seconds / len(labels))
    figures = f"{ours.smoothed['certified_accuracy']:.1%}", f"{ours.smoothed['samples']:.0f}"
    row(*figures, int(proven[few].sum()), int(np.sum(theirs)), f"{faster:.0f}")


def main():
    args = arguments(
        __doc__,
        **{"cases": ["cifar10-certified", "cifar10-l2"], "images": 0, "smoothed": 500, "fixed": 20},
        **{"reference": Path("reference"), "work": Path("runs/verdict"), "photos": Path("photos")},
    )
    bounds(args)
    print()
    smoothing(args)


if __name__ == "__main__":
    main()
