"""Measure whether mirroring an image, or zooming into it, keeps its class.

A linear classifier on random convolutional features learns the images as they are. It then judges
each image and its changed copy, both with that image left out. If classes are directions, such as
arrows or letters, the mirror images do worse, and if they are sizes or places, the zoomed ones do.
But two classes that it cannot tell apart show no harm even if the change swaps them, so it must
also tell every pair apart after the change.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.data.augment import DRAWS, zoom
from unshaken.data.images import Images, as_floats
from unshaken.data.sampling import distinct
from unshaken.statistics import wins_clearly

MOST_IMAGES, SIDE = 4000, 32
FILTERS, PATCH, CELLS = 96, 5, 2
RIDGE = 0.1  # per image, on features of variance 1
MIRRORING_LOSS = 0.25  # of a class's right answers: real photos lean a little to one side
CLEAR_SEPARATION = 4.0  # deviations: left-out scores depend on each other, so chance passes 2.5


def mirroring_is_safe(images: Images) -> bool:
    return _keeps_classes(images, lambda block: block.flip(3), MIRRORING_LOSS)


def zooming_is_safe(images: Images) -> bool:
    """No loss passes as harmless, since only the closer zooms would change a class."""
    draws = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    return _keeps_classes(images, lambda block: zoom(block, draws(len(block), DRAWS)), harmless=0)


@torch.no_grad()
def _keeps_classes(images: Images, change: Callable[[Tensor], Tensor], harmless: float) -> bool:
    """Return whether there is evidence that the change keeps every class."""
    sample = images.limited(MOST_IMAGES)
    sample = sample.select(distinct(sample.fingerprints()[:, 0]))  # copies defeat leave-one-out
    classes, labels = sample.labels.unique(return_inverse=True)
    if len(classes) < max(2, len(images.labels.unique())):
        return False
    blocks = (as_floats(block.cpu()) for block in sample.blocks())
    pairs = ([F.adaptive_avg_pool2d(each, SIDE) for each in (b, change(b))] for b in blocks)
    small, small_changed = map(torch.cat, zip(*pairs, strict=True))
    scores = _left_out_scores(small, small_changed, labels)
    if not _least_separation(scores[1], labels) > CLEAR_SEPARATION:
        return False
    plain, changed = (each.argmax(1) == labels for each in scores)

    def tally(chosen: Tensor) -> Tensor:
        """Count the chosen images in each class, followed by their total."""
        return torch.cat([labels.bincount(chosen.double()), chosen.sum()[None]])

    lost, gained = tally(plain & ~changed), tally(changed & ~plain)
    harmed = wins_clearly(lost, gained) & (lost - gained > harmless * tally(plain))
    return not harmed.any()


def _least_separation(scores: Tensor, labels: Tensor) -> float:
    """Return how far the scores part the hardest pair of classes, in deviations of chance.

    For classes a and b, this is the permutation test of whether score a less score b is higher on
    the images of a than on those of b.
    """
    leads, sizes = scores.gather(1, labels[:, None]) - scores, labels.bincount()[:, None]
    sums, squares = (
        leads.new_zeros(len(sizes), len(sizes)).index_add_(0, labels, each)
        for each in (leads, leads.square())
    )
    gap = sums / sizes + (sums / sizes).T
    variance = (squares + squares.T - (sums - sums.T).square() / (sizes + sizes.T)).clamp(min=1e-12)
    variance *= (1 / sizes + 1 / sizes.T) / (sizes + sizes.T - 1)
    return float((gap / variance.sqrt()).fill_diagonal_(torch.inf).min())


def _left_out_scores(images: Tensor, copies: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Score the images and their changed copies by leave-one-out ridge regression (closed form)."""
    filters = _filters(images)
    plain, changed = _features(images, filters), _features(copies, filters)
    deviation, mean = torch.std_mean(plain, 0, correction=0)
    deviation += 0.1 * deviation.mean() + 1e-6
    plain, changed = (plain - mean) / deviation, (changed - mean) / deviation
    # Each class weighs the same, or a rare one would never be the answer.
    targets = F.one_hot(labels) / labels.bincount().sqrt()
    ridge = RIDGE * max(len(labels), plain.shape[1]) * torch.eye(plain.shape[1])
    influence = torch.linalg.solve(plain.T @ plain + ridge, plain.T).T
    weights = influence.T @ targets
    errors = (targets - plain @ weights) / (1 - (influence * plain).sum(1, keepdim=True))

    def scores(features: Tensor) -> Tensor:
        return features @ weights - (influence * features).sum(1, keepdim=True) * errors

    return scores(plain), scores(changed)


def _filters(images: Tensor) -> Tensor:
    """Sample whitened image patches as filters (Coates et al., 2011), favouring high contrast."""
    patches = F.unfold(images[:: max(1, len(images) // 200)], PATCH, stride=3).mT.flatten(0, 1)
    patches = patches - patches.mean(0)
    variances, axes = torch.linalg.eigh(patches.T @ patches / len(patches))
    whiten = axes / (variances + 0.1 * variances.mean() + 1e-8).sqrt() @ axes.T
    odds = patches.norm(dim=1) + 1e-8
    chosen = torch.multinomial(odds, FILTERS, True, generator=torch.Generator().manual_seed(0))
    return (F.normalize(patches[chosen] @ whiten) @ whiten).view(FILTERS, -1, PATCH, PATCH)


def _features(images: Tensor, filters: Tensor) -> Tensor:
    features = []
    for batch in (images - images.mean((0, 2, 3), keepdim=True)).split(64):
        batch = batch.contiguous(memory_format=torch.channels_last)
        response = F.conv2d(batch, filters, stride=2)
        pooled = (F.adaptive_avg_pool2d(r.relu().square(), CELLS) for r in (response, -response))
        features.append(torch.cat([*pooled], 1).flatten(1).sqrt())
    return torch.cat(features)
