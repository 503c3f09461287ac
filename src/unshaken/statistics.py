"""Tests of whether a difference is more than chance."""

import math
from functools import lru_cache

import torch
from torch import Tensor

Z_95 = 1.959964


def wilson_interval(successes: float, count: int) -> tuple[float, float]:
    """The 95% confidence interval of a share."""
    spread = Z_95 * math.sqrt(successes * (count - successes) / count + Z_95**2 / 4)
    middle, scale = successes + Z_95**2 / 2, count + Z_95**2
    share = successes / count  # rounding must not leave it outside its own interval
    low, high = (middle - spread) / scale, (middle + spread) / scale
    return max(0.0, min(share, low)), min(1.0, max(share, high))


def clearly_below(share: float, other: float, count: int) -> bool:
    """Whether the intervals of two shares of `count` images lie apart."""
    return wilson_interval(share * count, count)[1] < wilson_interval(other * count, count)[0]


def wins_clearly(wins: Tensor | int, losses: Tensor | int, deviations: float = 2.5) -> Tensor:
    """McNemar's test, on the images where just one of two rivals is right."""
    lead, contested = torch.as_tensor(wins - losses), torch.as_tensor(wins + losses)
    return lead > deviations * contested.sqrt()


def is_skewed(sample: Tensor, labels: Tensor, odds: float = 1e-3) -> bool:
    """Whether a fair draw from `labels` would hardly give some class such a share (Chernoff)."""
    expected = labels.bincount().double() / len(labels)
    found = sample.bincount(minlength=len(expected)).double() / len(sample)
    surprise = found.xlogy(found / expected) + (1 - found).xlogy((1 - found) / (1 - expected))
    return len(sample) * float(surprise.nan_to_num().max()) > math.log(len(expected) / odds)


def nearly_one_class(predictions: Tensor, labels: Tensor) -> bool:
    """Whether the predictions leave their commonest class far less often than the labels do."""
    predicted, labelled = (len(each) - int(each.bincount().max()) for each in (predictions, labels))
    return labelled >= 3 and 5 * predicted < labelled  # a good model can miss one or two


def agreement_by_chance(predictions: Tensor, labels: Tensor) -> float:
    """The accuracy of the same predictions in a random order. One class alone gives no evidence."""
    size = int(max(predictions.max(), labels.max())) + 1
    predicted, labelled = (each.bincount(minlength=size) for each in (predictions, labels))
    return int(predicted @ labelled) / len(labels) ** 2 if labelled.count_nonzero() > 1 else 0.0


@lru_cache(maxsize=2**16)
def lowest_probability(successes: int, count: int, risk: float) -> float:
    """Clopper and Pearson's lower bound: a smaller one gives so many less often than `risk`."""
    # Terms further out are too small for float64 to add.
    wins = torch.arange(successes, min(count, successes + 10 * math.isqrt(count) + 50) + 1).double()
    ways = math.lgamma(count + 1) - (wins + 1).lgamma() - (count - wins + 1).lgamma()
    low, high = 0.0, successes / count
    for _ in range(40 if successes else 0):
        p = (low + high) / 2
        tail = (ways + wins * math.log(p) + (count - wins) * math.log1p(-p)).logsumexp(0)
        low, high = (p, high) if tail < math.log(risk) else (low, p)
    return low
