"""How close each (image, wrong class) pair has come, and the two ways to bring it closer."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import rules, square
from unshaken.attacks.blur import blurred
from unshaken.attacks.gradient import Slope, ascend, backprop
from unshaken.attacks.scout import Scout
from unshaken.evaluation.contest import Contest, first_of_each
from unshaken.threat import Region

MOMENTUM = 0.25  # 0 is best on MNIST and 0.5 on CIFAR-10, and this is close to both

Start = Callable[[Region, Tensor], Tensor]
"""From the region around some images and their rows, the points to climb from."""


def _leads(logits: Tensor, labels: Tensor) -> Tensor:
    """The true logit's lead over each class. Infinite over itself, and where it is not a number."""
    leads = losses.pick(logits, labels)[:, None] - logits
    return leads.nan_to_num_(math.inf, math.inf).scatter_(1, labels[:, None], math.inf)


class _Runner(Scout):
    """A scout that also keeps the lowest lead over each class."""

    leads: Tensor | None = None

    def _note(self, points: Tensor, logits: Tensor) -> None:
        super()._note(points, logits)
        leads = _leads(logits, self.labels)
        self.leads = leads if self.leads is None else torch.minimum(self.leads, leads)


class Standings:
    """Tensors named for pairs have a row per image and a column per class."""

    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        self.at_start = _leads(contest.clean_logits, contest.labels)
        """Per pair, the lead on the clean image."""
        self.left = self.at_start.clone()
        """Per pair, the lowest lead at any point so far."""
        self.closest = contest.images.clone()
        """Per image, the point where its margin was lowest."""
        self.rough = contest.subject.rough
        """While this is set, a climb takes its gradients from it, except in its last quarter."""

    @property
    def removed(self) -> Tensor:
        return (self.at_start - self.left).nan_to_num(0.0, 0.0, 0.0)

    @property
    def scale(self) -> Tensor:
        """Per pair, the lead removed so far, but at least the usual: a gradient may hide it."""
        removed = self.removed
        usual = losses.pick(removed, self.left.argmin(1))[self.contest.standing].mean()
        return removed.clamp_min(usual.nan_to_num(0.0) + torch.finfo(removed.dtype).tiny)

    @property
    def distance(self) -> Tensor:
        """Per pair, the lead left in units of the lead removed. Infinite once the image fell."""
        distance = (self.left / self.scale).clamp_max(1e6).masked_fill(self.unmoved[:, None], 0)
        return distance.masked_fill(~self.contest.standing[:, None] | self.left.isinf(), math.inf)

    @property
    def unmoved(self) -> Tensor:
        """Per image: no attack has changed its output, and it may be any distance from falling.

        A few such images are normal where logits are in plain view: all their units are off.
        """
        standing = self.contest.standing
        flat = standing & (self.removed.amax(1) <= 0)
        return flat & (self.contest.subject.may_saturate or 2 * flat.sum() > standing.sum())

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
        for batch, region, runner in self._batches(images):
            objective = partial(_target_lead, targets[batch], runner.labels)
            slope = exact = backprop(runner, objective)
            if self.rough:
                slope = _switching(backprop(self.rough, objective), steps - steps // 4, exact)
            slope = blurred(slope, region, steps, blur)
            rule = rules.heavy_ball(region, sizes, MOMENTUM)
            runner.look(ascend(slope, rule, start(region, images[batch]), steps))

    def search_squares(self, images: Tensor, queries: int) -> None:
        """Go on from each image's closest point without gradients, in ever smaller squares."""
        largest = max(2.0, min(self.closest.shape[2:]) / 3)
        sides = [round(largest * (2 / largest) ** (query / queries)) for query in range(queries)]
        for batch, region, runner in self._batches(images):
            runner.look(self.closest[images[batch]])
            square.search(runner, region, sides)

    def _batches(self, images: Tensor) -> Iterator[tuple[Tensor, Region, _Runner]]:
        """Positions in `images`, and a runner for them. What it finds is booked afterwards."""
        contest = self.contest
        waiting = torch.arange(len(images), device=images.device)
        while len(waiting := waiting[contest.standing[images[waiting]]]):
            batch, waiting = waiting.tensor_split([contest.subject.batch_size])
            clean = contest.images[rows := images[batch]]
            runner = _Runner(contest.subject, clean, contest.labels[rows])
            yield batch, contest.threat.around(clean), runner
            self._book(rows, runner)

    def _book(self, rows: Tensor, runner: _Runner) -> None:
        assert runner.leads is not None
        self.left.scatter_reduce_(0, rows[:, None].expand_as(runner.leads), runner.leads, "amin")
        record = first_of_each(rows, runner.margins <= self.left[rows].amin(1))
        self.closest[rows[record]] = runner.points[record]
        # A random model's margin is known only roughly, so its near misses get a second look too.
        promising = runner.broken | (runner.margins < self.contest.subject.margin_noise)
        self.contest.submit(rows[promising], runner.points[promising])
        self.contest.approach(rows[~promising], runner.margins[~promising])


def _switching(first: Slope, at: int, second: Slope) -> Slope:
    return lambda points, step: (first if step < at else second)(points, step)


def _target_lead(targets: Tensor, labels: Tensor, logits: Tensor, _: int) -> Tensor:
    return losses.pick(logits, targets) - losses.pick(logits, labels)
