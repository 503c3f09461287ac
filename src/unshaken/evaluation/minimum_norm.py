"""A gradient search for the smallest change, in a ball that follows the decision boundary."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks.gradient import Rule, ascend, backprop
from unshaken.evaluation.pair_attacks import MOMENTUM, Ascent, target_lead
from unshaken.evaluation.pair_table import MAX_CLASSES, class_sensitivity, pair_margins
from unshaken.evaluation.verifier import Verifier, first_of_each
from unshaken.threats import Threat, per_image, unit_length

REACH = 2.5  # a class is tried if its margin, for its sensitivity, is within this of the example's
FEWEST_CLASSES = 3
OVERSHOOT = 2e-5  # of the clean margin: how far past the boundary the search aims


class Round(NamedTuple):
    ascent: Ascent
    within: float
    """It takes the pairs whose estimated radius is below this multiple of the image's lowest."""


ROUNDS = (
    Round(Ascent("last", 2), math.inf),
    Round(Ascent("last", 6), 1.25),
    Round(Ascent("last", 10, polish=10), 1.05),
    Round(Ascent("last", polish=25), 1.008),
)


class MinimumNormSearch:
    """Attacks (image, wrong class) pairs of broken images, and proposes smaller examples."""

    def __init__(self, verifier: Verifier, rows: Tensor, radii: Tensor, every_class: bool) -> None:
        """`radii` holds each image's radius so far, which the caller lowers in place."""
        self.verifier, self.radii = verifier, radii
        margins = pair_margins(verifier.clean_logits, verifier.labels)
        ratio = (margins / class_sensitivity(verifier).clamp_min(0.85))[rows]
        found = verifier.predictions[rows]
        found = found.where(found >= 0, ratio.argmin(1))  # NaN logits predict no class
        reach = REACH * losses.pick(ratio, found)
        ratio = ratio.scatter(1, found[:, None], 0)  # the class of the example always takes part
        ratios, targets = ratio.topk(min(MAX_CLASSES, ratio.shape[1] - 1), largest=False)
        wanted = ratios < reach[:, None]
        wanted[:, :FEWEST_CLASSES] = True
        wanted[:, 1:] &= every_class
        wanted &= margins[rows].gather(1, targets).isfinite()
        self.images, self.targets = rows[:, None].expand_as(targets)[wanted], targets[wanted]
        self.clean_margins = margins[self.images, self.targets]
        self.estimates = radii[self.images]
        """Per pair, the radius at which its margin would be zero."""
        self.changes = (verifier.examples - verifier.images).bfloat16()[self.images]
        self.changes[self.targets != verifier.predictions[self.images]] = 0

    def run(self, plan: Round, clearance: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows and smaller points at which the margin is below minus the `clearance`."""
        lowest = self.radii.scatter_reduce(
            0, self.images, self.estimates, "amin", include_self=False
        )
        lowest = lowest[self.images]
        close = self.estimates < plan.within * lowest.minimum(self.radii[self.images])
        chosen = (close | (self.estimates <= lowest)).nonzero().squeeze(1)
        for batch in chosen.split(self.verifier.target_model.batch_size) if len(chosen) else ():
            ball = self._attack(batch, plan.ascent, clearance[rows := self.images[batch]])
            smallest = self.radii.scatter_reduce(0, rows, ball.best_lengths, "amin")[rows]
            better = (ball.best_lengths < self.radii[rows]) & (ball.best_lengths <= smallest)
            if len(best := first_of_each(rows, better)):
                yield rows[best], ball.best_points[best]

    def _attack(self, batch: Tensor, ascent: Ascent, clearance: Tensor) -> "_FollowingBall":
        verifier, rows = self.verifier, self.images[batch]
        model, clean = verifier.target_model, verifier.images[rows]
        radii, margins = self.estimates[batch], self.clean_margins[batch]
        clearance = 2 * clearance + model.margin_noise / 2
        ball = _FollowingBall(verifier.threat, clean, radii, margins, clearance)
        objective = target_lead(self.targets[batch], verifier.labels[rows])
        slope = backprop(ascent.models(verifier, ball.region), objective)
        start = ball.region.project(clean + self.changes[batch])
        points = ascend(slope, ball.rule(ascent.sizes), start, len(ascent.sizes))
        with torch.no_grad():
            ball.follow(points, objective(model(points), 0))
        self.estimates[batch], self.changes[batch] = ball.radii, (points - clean).bfloat16()
        return ball


class _FollowingBall:
    """A ball around each image that grows while its margin is positive, and shrinks otherwise."""

    def __init__(
        self, threat: Threat, images: Tensor, radii: Tensor, margins: Tensor, clearance: Tensor
    ) -> None:
        self._threat, self._clean_margins, self._clearance = threat, margins, clearance
        self.radii, self.region = radii, threat.with_budgets(radii).around(images)
        self.best_points, self.best_lengths = images, torch.full_like(radii, math.inf)

    def follow(self, points: Tensor, leads: Tensor, damping: float = 1.0) -> None:
        """Note the points, and move each radius to where a straight line puts the boundary."""
        lengths = self._threat.length(points - self.region.centre)
        better = (leads > self._clearance) & (lengths < self.best_lengths)
        self.best_points = points.where(per_image(better), self.best_points)
        self.best_lengths = lengths.where(better, self.best_lengths)
        wanted_fall = self._clean_margins * (1 + OVERSHOOT) + 2 * self._clearance
        factor = (wanted_fall / (self._clean_margins + leads).clamp_min(1e-30)).nan_to_num(1.0)
        moved = self.radii * factor.clamp(0.25, 4) ** damping
        self.radii = moved.where(lengths > 0, self.radii).clamp_max(2 * self._threat.eps)
        self.region = self._threat.with_budgets(self.radii).around(self.region.centre)

    def rule(self, sizes: list[float]) -> Rule:
        velocity = torch.zeros_like(self.region.centre)

        def rule(points: Tensor, leads: Tensor, gradient: Tensor, step: int) -> Tensor:
            before, centre = self.radii, self.region.centre
            self.follow(points, leads, damping=1 - step / len(sizes) / 2)
            grown = centre + (points - centre) * per_image((self.radii / before).clamp_min(1))
            velocity.mul_(MOMENTUM).add_(unit_length(gradient))
            moved = self.region.moved(self.region.project(grown), velocity, sizes[step])
            return self.region.stretch(moved)

        return rule
