"""How close each (image, wrong class) pair has come, and the two ways to bring it closer."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import rules, square
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.blur import blurred
from unshaken.attacks.gradient import Slope, ascend, backprop
from unshaken.evaluation.verifier import Verifier, first_of_each
from unshaken.threats import Region

MOMENTUM = 0.25  # 0 is best on MNIST and 0.5 on CIFAR-10, and this is close to both

Start = Callable[[Region, Tensor], Tensor]
"""From the region around some images and their rows, the points to climb from."""


def _leads(logits: Tensor, labels: Tensor) -> Tensor:
    """The true logit's lead over each class. Infinite over itself, and where it is not a number."""
    leads = losses.pick(logits, labels)[:, None] - logits
    return leads.nan_to_num_(math.inf, math.inf).scatter_(1, labels[:, None], math.inf)


class _PairTracker(BestPoint):
    """A scout that also keeps the lowest lead over each class."""

    leads: Tensor | None = None

    def _note(self, points: Tensor, logits: Tensor) -> None:
        super()._note(points, logits)
        leads = _leads(logits, self.labels)
        self.leads = leads if self.leads is None else torch.minimum(self.leads, leads)


class PairTable:
    """Tensors named for pairs have a row per image and a column per class."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.at_start = _leads(verifier.clean_logits, verifier.labels)
        """Per pair, the lead on the clean image."""
        self.left = self.at_start.clone()
        """Per pair, the lowest lead at any point so far."""
        self.closest = verifier.images.clone()
        """Per image, the point where its margin was lowest."""
        self.in_bfloat16 = verifier.target_model.in_bfloat16
        """While this is set, a climb takes its gradients from it, except in its last quarter."""

    @property
    def removed(self) -> Tensor:
        return (self.at_start - self.left).nan_to_num(0.0, 0.0, 0.0)

    @property
    def scale(self) -> Tensor:
        """Per pair, the lead removed so far, but at least the usual: a gradient may hide it."""
        removed = self.removed
        usual = losses.pick(removed, self.left.argmin(1))[self.verifier.surviving].mean()
        return removed.clamp_min(usual.nan_to_num(0.0) + torch.finfo(removed.dtype).tiny)

    @property
    def distance(self) -> Tensor:
        """Per pair, the lead left in units of the lead removed. Infinite once the image fell."""
        distance = (self.left / self.scale).clamp_max(1e6).masked_fill(self.unmoved[:, None], 0)
        return distance.masked_fill(~self.verifier.surviving[:, None] | self.left.isinf(), math.inf)

    @property
    def unmoved(self) -> Tensor:
        """Per image: no attack has changed its output, and it may be any distance from falling.

        A few such images are normal where logits are in plain view: all their units are off.
        """
        surviving = self.verifier.surviving
        flat = surviving & (self.removed.amax(1) <= 0)
        return flat & (self.verifier.target_model.may_saturate or 2 * flat.sum() > surviving.sum())

    def climb(
        self,
        images: Tensor,
        targets: Tensor,
        start: Start,
        steps: int,
        size: float = 2.0,
        blur: float = 1.0,
    ) -> None:
        """Raise each target's logit above the true one. Step size and blur both fall to zero."""
        sizes = [size * (1 + math.cos(math.pi * t / steps)) / 2 for t in range(steps)]
        for batch, region, tracker in self._batches(images):
            objective = partial(_target_lead, targets[batch], tracker.labels)
            slope = exact = backprop(tracker, objective)
            if self.in_bfloat16:
                slope = _switching(backprop(self.in_bfloat16, objective), steps - steps // 4, exact)
            slope = blurred(slope, region, steps, blur)
            rule = rules.heavy_ball(region, sizes, MOMENTUM)
            tracker.query(ascend(slope, rule, start(region, images[batch]), steps))

    def search_squares(self, images: Tensor, queries: int) -> None:
        """Go on from each image's closest point without gradients, in ever smaller squares."""
        largest = max(2.0, min(self.closest.shape[2:]) / 3)
        sides = [round(largest * (2 / largest) ** (query / queries)) for query in range(queries)]
        for batch, region, tracker in self._batches(images):
            tracker.query(self.closest[images[batch]])
            square.search(tracker, region, sides)

    def _batches(self, images: Tensor) -> Iterator[tuple[Tensor, Region, _PairTracker]]:
        """Positions in `images`, and a runner for them. What it finds is booked afterwards."""
        verifier = self.verifier
        waiting = torch.arange(len(images), device=images.device)
        while len(waiting := waiting[verifier.surviving[images[waiting]]]):
            batch, waiting = waiting.tensor_split([verifier.target_model.batch_size])
            clean = verifier.images[rows := images[batch]]
            tracker = _PairTracker(verifier.target_model, clean, verifier.labels[rows])
            yield batch, verifier.threat.around(clean), tracker
            self._book(rows, tracker)

    def _book(self, rows: Tensor, tracker: _PairTracker) -> None:
        assert tracker.leads is not None
        self.left.scatter_reduce_(0, rows[:, None].expand_as(tracker.leads), tracker.leads, "amin")
        record = first_of_each(rows, tracker.margins <= self.left[rows].amin(1))
        self.closest[rows[record]] = tracker.points[record]
        # A random model's margin is known only roughly, so its near misses get a second look too.
        promising = tracker.broken | (tracker.margins < self.verifier.target_model.margin_noise)
        self.verifier.submit(rows[promising], tracker.points[promising])
        self.verifier.approach(rows[~promising], tracker.margins[~promising])


def _switching(first: Slope, at: int, second: Slope) -> Slope:
    return lambda points, step: (first if step < at else second)(points, step)


def _target_lead(targets: Tensor, labels: Tensor, logits: Tensor, _: int) -> Tensor:
    return losses.pick(logits, targets) - losses.pick(logits, labels)
