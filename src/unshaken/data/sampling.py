"""Choose stratified subsets of images. Every choice is the same on every machine."""

import torch
from torch import Tensor

GOLDEN_RATIO = (5**0.5 - 1) / 2


def in_proportion(labels: Tensor, count: int) -> Tensor:
    """Choose `count` rows in the class proportions, spread evenly over each class."""
    scattered = _scatter(torch.arange(len(labels))).argsort()
    by_class = scattered[labels[scattered].argsort(stable=True)]
    return by_class[(2 * torch.arange(count) + 1) * len(labels) // (2 * count)].sort().values


def first_of_each_class(labels: Tensor, count: int) -> Tensor:
    """Choose `count` rows: one of each class, and then more in the class proportions.

    Each class's last image is taken last, so holding the chosen ones out leaves every class.
    """
    rank, size = rank_in_class(labels)
    depth = ((rank + 0.5) / size).where(rank > 0, 0).where(rank < size - 1, 1)
    ties = _scatter(labels).argsort(stable=True)  # or the early classes would win them all
    return ties[depth[ties].argsort(stable=True)[:count]].sort().values


def rank_in_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's position within its class, and the size of that class."""
    order, sizes = labels.argsort(stable=True), labels.bincount()
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[order]]
    return rank, sizes[labels]


def distinct(fingerprints: Tensor) -> Tensor:
    """Return the rows of the images that do not duplicate an earlier one."""
    values, group = fingerprints.unique(return_inverse=True)
    first = torch.full_like(values, len(group))
    return first.scatter_reduce_(0, group, torch.arange(len(group)), "amin").sort().values


def _scatter(numbers: Tensor) -> Tensor:
    """Map integers to a low-discrepancy sequence in [0, 1), which shuffles without a seed."""
    return (numbers.double() * GOLDEN_RATIO).frac()
