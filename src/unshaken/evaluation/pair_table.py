"""The lowest margin of each (image, wrong class) pair, and the two searches that lower it."""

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
"""Maps the region around some images, and their row numbers, to a search's starting points."""


def _pair_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the true logit minus each logit, with infinity for the true class and for NaN."""
    pair_margins = losses.pick(logits, labels)[:, None] - logits
    return pair_margins.nan_to_num_(math.inf, math.inf).scatter_(1, labels[:, None], math.inf)


class _PairTracker(BestPoint):
    """A `BestPoint` that also keeps the lowest margin over each class."""

    pair_margins: Tensor | None = None

    def _note(self, points: Tensor, logits: Tensor) -> None:
        super()._note(points, logits)
        new, old = _pair_margins(logits, self.labels), self.pair_margins
        self.pair_margins = new if old is None else torch.minimum(old, new)


class PairTable:
    """The search's progress. A per-pair tensor has a row per image and a column per class."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.clean_margins = _pair_margins(verifier.clean_logits, verifier.labels)
        """Per pair, the margin on the clean image."""
        self.margins = self.clean_margins.clone()
        """Per pair, the lowest margin at any point so far."""
        self.closest = verifier.images.clone()
        """Per image, the point where its margin was lowest."""
        self.in_bfloat16 = verifier.target_model.in_bfloat16
        """If set, a gradient search uses this model for all but the last quarter of its steps."""

    @property
    def reduction(self) -> Tensor:
        return (self.clean_margins - self.margins).nan_to_num(0.0, 0.0, 0.0)

    @property
    def scale(self) -> Tensor:
        """Per pair, the reduction so far, raised to the average in case gradients mislead."""
        reduction = self.reduction
        usual = losses.pick(reduction, self.margins.argmin(1))[self.verifier.surviving].mean()
        return reduction.clamp_min(usual.nan_to_num(0.0) + torch.finfo(reduction.dtype).tiny)

    @property
    def distance(self) -> Tensor:
        """Per pair, the remaining margin in units of `scale`, or infinity for a broken image."""
        distance = (self.margins / self.scale).clamp_max(1e6).masked_fill(self.unmoved[:, None], 0)
        excluded = ~self.verifier.surviving[:, None] | self.margins.isinf()
        return distance.masked_fill(excluded, math.inf)

    @property
    def unmoved(self) -> Tensor:
        """Per image, whether no attack has lowered its margin, so that its distance is unknown.

        A few such images are normal if the logits cannot saturate, because all their units are off.
        """
        surviving = self.verifier.surviving
        flat = surviving & (self.reduction.amax(1) <= 0)
        return flat & (self.verifier.target_model.may_saturate or 2 * flat.sum() > surviving.sum())

    def gradient_search(
        self,
        images: Tensor,
        targets: Tensor,
        start: Start,
        steps: int,
        size: float = 2.0,
        blur: float = 1.0,
    ) -> None:
        """Maximise each target's logit minus the true one. Step size and blur decay to zero."""
        sizes = [size * (1 + math.cos(math.pi * t / steps)) / 2 for t in range(steps)]
        for batch, region, tracker in self._batches(images):
            objective = partial(_negative_margin, targets[batch], tracker.labels)
            slope = exact = backprop(tracker, objective)
            if self.in_bfloat16:
                slope = _switching(backprop(self.in_bfloat16, objective), steps - steps // 4, exact)
            slope = blurred(slope, region, steps, blur)
            rule = rules.heavy_ball(region, sizes, MOMENTUM)
            tracker.query(ascend(slope, rule, start(region, images[batch]), steps))

    def square_search(self, images: Tensor, queries: int) -> None:
        """Run the Square attack from each image's closest point, with ever smaller squares."""
        largest = max(2.0, min(self.closest.shape[2:]) / 3)
        sides = [round(largest * (2 / largest) ** (query / queries)) for query in range(queries)]
        for batch, region, tracker in self._batches(images):
            tracker.query(self.closest[images[batch]])
            square.search(tracker, region, sides)

    def _batches(self, images: Tensor) -> Iterator[tuple[Tensor, Region, _PairTracker]]:
        """Yield batches of positions in `images`, and record what each one's tracker has found."""
        verifier = self.verifier
        waiting = torch.arange(len(images), device=images.device)
        while len(waiting := waiting[verifier.surviving[images[waiting]]]):
            batch, waiting = waiting.tensor_split([verifier.target_model.batch_size])
            clean = verifier.images[rows := images[batch]]
            tracker = _PairTracker(verifier.target_model, clean, verifier.labels[rows])
            yield batch, verifier.threat.around(clean), tracker
            self._record(rows, tracker)

    def _record(self, rows: Tensor, tracker: _PairTracker) -> None:
        margins = tracker.pair_margins
        assert margins is not None
        self.margins.scatter_reduce_(0, rows[:, None].expand_as(margins), margins, "amin")
        improved = first_of_each(rows, tracker.margins <= self.margins[rows].amin(1))
        self.closest[rows[improved]] = tracker.points[improved]
        # A random model's margin is noisy, so its near misses are verified too.
        promising = tracker.broken | (tracker.margins < self.verifier.target_model.margin_noise)
        self.verifier.submit(rows[promising], tracker.points[promising])
        self.verifier.record_margins(rows[~promising], tracker.margins[~promising])


def _switching(first: Slope, at: int, second: Slope) -> Slope:
    return lambda points, step: (first if step < at else second)(points, step)


def _negative_margin(targets: Tensor, labels: Tensor, logits: Tensor, _: int) -> Tensor:
    return losses.pick(logits, targets) - losses.pick(logits, labels)
