"""Measure how far plain PGD would overstate a model on which the search had to widen."""

from torch import Tensor

from unshaken.attacks import Pgd
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.pgd import pgd
from unshaken.attacks.rules import cosine_sizes
from unshaken.evaluation.pair_attacks import target_lead
from unshaken.evaluation.verifier import Verifier

STEPS = 30
LEAST_SHARE, LEAST_COUNT = 0.015, 4  # with less, the model counts as ordinary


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
    # PGD falls a few points short on any network, by its fixed step and its choice of class. That
    # is no fault of the gradient, so an image must also survive an attack that is spared both.
    region, targets = verifier.threat.around(images), verifier.predictions[rows].clamp_min(0)
    objective = target_lead(targets, labels)
    best_point.query(pgd(best_point, objective, region, images, cosine_sizes(2, STEPS)))
    for attack in Pgd(), Pgd(loss="margin"):
        best_point.query(attack(best_point, images, labels, verifier.threat))
    return int((~best_point.broken).sum())


def misleads(missed: int, count: int) -> bool:
    return missed >= max(LEAST_COUNT, LEAST_SHARE * count)
