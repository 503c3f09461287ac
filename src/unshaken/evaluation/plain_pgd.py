"""Measure how far plain PGD would overstate a model on which the search had to widen."""

from torch import Tensor

from unshaken.attacks import Pgd
from unshaken.attacks.best_point import BestPoint
from unshaken.evaluation.verifier import Verifier

# Cross-entropy alone overstates even an ordinary network by a few points, so an image must survive
# both losses.
PLAIN_PGD = Pgd(), Pgd(loss="margin")
LEAST_SHARE, LEAST_COUNT = 0.03, 4  # with less, the model counts as ordinary


def count_missed_by_pgd(verifier: Verifier) -> int:
    """Return how many of the broken images survive plain PGD, or 0 for an ordinary model."""
    model, missed = verifier.target_model, verifier.attacked_successfully
    if not verifier.is_rough or model.lacks_gradient or not len(missed):
        return 0
    with verifier.stage("check of plain PGD"):
        return sum(_survivors(verifier, rows) for rows in missed.split(model.batch_size))


def _survivors(verifier: Verifier, rows: Tensor) -> int:
    images, labels = verifier.images[rows], verifier.labels[rows]
    best_point = BestPoint(verifier.target_model, images, labels)
    for attack in PLAIN_PGD:
        best_point.query(attack(best_point, images, labels, verifier.threat))
    return int((~best_point.broken).sum())


def misleads(missed: int, count: int) -> bool:
    return missed >= max(LEAST_COUNT, LEAST_SHARE * count)
