"""Measure how far plain PGD would overstate a model on which the search had to widen."""

import torch

from unshaken.attacks import Pgd
from unshaken.attacks.best_point import BestPoint
from unshaken.evaluation.verifier import Verifier

# Cross-entropy alone overstates even an ordinary network by a few points, so an image must survive
# both losses.
PLAIN_PGD = Pgd(), Pgd(loss="margin")
LEAST_SHARE, LEAST_COUNT = 0.03, 4  # with less, the model counts as ordinary


def count_missed_by_pgd(verifier: Verifier) -> int:
    """Return how many of the images that the search broke survive plain PGD."""
    model = verifier.target_model
    missed = verifier.attacked_successfully
    for attack in PLAIN_PGD:
        batches, missed = missed.split(model.batch_size) if len(missed) else (), missed[:0]
        for rows in batches:
            images, labels = verifier.images[rows], verifier.labels[rows]
            best_point = BestPoint(model, images, labels)
            best_point.query(attack(best_point, images, labels, verifier.threat))
            missed = torch.cat([missed, rows[~best_point.broken]])
    return len(missed)


def misleads(missed: int, count: int) -> bool:
    return missed >= max(LEAST_COUNT, LEAST_SHARE * count)
