"""Find each broken image's radius: the smallest change that makes the model wrong."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks.gradient import Rule, ascend, backprop
from unshaken.evaluation.pair_attacks import MOMENTUM, Ascent, target_lead
from unshaken.evaluation.pair_table import MAX_CLASSES, class_sensitivity, pair_margins
from unshaken.evaluation.verifier import Verifier, first_of_each
from unshaken.threats import Threat, per_image, unit_length

BISECTIONS = 6
STEP_DOWN = 0.98  # the suite searches this far below the radii that it checks
TOLERATED_SHARE = 0.01  # of the radii, which the suite may find to be clearly too large
BUDGETS = 8  # if more are, it searches at this many budgets
REACH = 2.5  # a class is tried if its margin, for its sensitivity, is within this of the lowest
FEWEST_CLASSES = 3
OVERSHOOT = 2e-5  # of the clean margin: how far past the boundary the search aims
CLEARANCE = 3e-6  # of the logits' size: an example this far past it is wrong in any batch


class _Round(NamedTuple):
    ascent: Ascent
    within: float
    """It takes the pairs whose estimated radius is below this multiple of the image's lowest."""


ROUNDS = (
    _Round(Ascent("last", 2), math.inf),
    _Round(Ascent("last", 6), 1.25),
    _Round(Ascent("last", 10, polish=10), 1.05),
    _Round(Ascent("last", polish=25), 1.008),
)


class Radii:
    """Holds each image's smallest verified example. It lowers the verifier's own in place."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        lengths = verifier.threat.length(verifier.examples - verifier.images)
        self.values = lengths.clamp_max(verifier.threat.eps).where(~verifier.surviving, math.inf)
        """Per image: 0 if it is wrong as it is, and infinity if it survived the budget."""
        self.clearance = CLEARANCE * verifier.clean_logits.nan_to_num(0, 0, 0).abs().amax(1)

    def adopt(self, rows: Tensor, smaller: Verifier) -> None:
        """Take the examples that were verified at a smaller budget, for these of our images."""
        broken = ~smaller.surviving
        examples, predictions = smaller.examples[broken], smaller.predictions[broken]
        self._keep(rows[broken], examples, predictions, smaller.threat.eps)

    def submit(self, rows: Tensor, candidates: Tensor) -> Tensor:
        """Keep each candidate that the model gets clearly wrong, and return which those were."""
        verifier = self.verifier
        predictions, logits = verifier.target_model.classify(candidates)
        wrong = predictions != verifier.labels[rows]
        wrong &= ~(losses.margin(logits, verifier.labels[rows]) > -self.clearance[rows])
        self._keep(rows[wrong], candidates[wrong], predictions[wrong], verifier.threat.eps)
        return wrong

    def _keep(self, rows: Tensor, examples: Tensor, predictions: Tensor, budget: float) -> None:
        verifier = self.verifier
        # Rounding can make a change within the budget measure a little more.
        lengths = verifier.threat.length(examples - verifier.images[rows]).clamp_max(budget)
        smaller = lengths < self.values[rows]
        rows = rows[smaller]
        self.values[rows] = lengths[smaller]
        verifier.examples[rows], verifier.predictions[rows] = (
            examples[smaller],
            predictions[smaller],
        )

    def minimise(self, search: Callable[[Verifier], None]) -> None:
        """`search` runs the suite, which checks the radii and, on a rough model, corrects them."""
        verifier = self.verifier
        if not len(rows := verifier.attacked_successfully):
            return
        with verifier.stage("radius"):
            self._shrink(rows, ROUNDS)
            before = self.values.clone()
            check = self._search_below(float(before[rows].median()) * STEP_DOWN, verifier, search)
            self._shrink((self.values < before).nonzero().squeeze(1), ROUNDS[-2:])
            if (self.values < before * STEP_DOWN).sum() > max(1, TOLERATED_SHARE * len(rows)):
                before = self.values.clone()
                self._search_down(check, search)
                self._shrink((self.values < before).nonzero().squeeze(1), ROUNDS[-2:])

    def _search_down(self, last: Verifier, search: Callable[[Verifier], None]) -> None:
        """Search at ever smaller budgets, each time on the images that no search has failed on."""
        budget = self.verifier.threat.eps
        for left in range(BUDGETS, 0, -1):
            radii = self.values[(self.values > 0) & (self.values <= budget)]
            if not len(radii):
                return
            ceiling, budget = budget, float(radii.float().quantile(1 - 1 / left)) * STEP_DOWN
            last = self._search_below(budget, last, search, ceiling)

    def _search_below(
        self,
        budget: float,
        like: Verifier,
        search: Callable[[Verifier], None],
        ceiling: float | None = None,
    ) -> Verifier:
        """Run the suite at this budget, on the images whose radius is between it and `ceiling`."""
        within = (self.values > budget) & (self.values <= (ceiling or self.verifier.threat.eps))
        rows = within.nonzero().squeeze(1)
        search(smaller := self.verifier.at_smaller_budget(budget, rows, like))
        self.adopt(rows, smaller)
        self.verifier.is_sparse |= smaller.is_sparse
        return smaller

    def _shrink(self, rows: Tensor, rounds: tuple[_Round, ...]) -> None:
        if not len(rows):
            return
        if self.verifier.target_model.lacks_gradient:  # estimates are too dear for so many steps
            self._bisect(rows, 2 * BISECTIONS)
            return
        self._bisect(rows, BISECTIONS)
        search = _RadiusSearch(self, rows, every_class=rounds is ROUNDS)
        for plan in rounds:
            search.run(plan)

    def _bisect(self, rows: Tensor, times: int) -> None:
        """Shrink each example in its own direction."""
        verifier = self.verifier
        for batch in rows.split(verifier.target_model.batch_size):
            images, low = verifier.images[batch], torch.zeros_like(self.values[batch])
            for _ in range(times):
                middle = (low + self.values[batch]) / 2
                shrunk = verifier.threat.with_budgets(middle).around(images).project
                low = low.where(self.submit(batch, shrunk(verifier.examples[batch])), middle)


class _RadiusSearch:
    """Attacks (image, wrong class) pairs, each within a ball that follows the decision boundary."""

    def __init__(self, radii: Radii, rows: Tensor, every_class: bool) -> None:
        self.radii, verifier = radii, radii.verifier
        margins = pair_margins(verifier.clean_logits, verifier.labels)
        ratio = (margins / class_sensitivity(verifier).clamp_min(0.85))[rows]
        found = verifier.predictions[rows].clamp_min(0)
        lowest = losses.pick(ratio, found).maximum(ratio.amin(1))
        ratio = ratio.scatter(1, found[:, None], 0)  # the class of the example always takes part
        ratios, targets = ratio.topk(min(MAX_CLASSES, ratio.shape[1] - 1), largest=False)
        # Near the boundary, every other class's margin is many times the lowest.
        wanted = ratios < REACH * lowest[:, None]
        wanted[:, :FEWEST_CLASSES] = True
        wanted[:, 1:] &= every_class
        wanted &= margins[rows].gather(1, targets).isfinite()
        self.images, self.targets = rows[:, None].expand_as(targets)[wanted], targets[wanted]
        self.clean_margins = margins[self.images, self.targets]
        self.estimates = radii.values[self.images]
        """Per pair, the radius at which its margin would be zero."""
        self.changes = (verifier.examples - verifier.images).bfloat16()[self.images]
        self.changes[self.targets != verifier.predictions[self.images]] = 0

    def run(self, plan: _Round) -> None:
        radii, verifier = self.radii, self.radii.verifier
        lowest = radii.values.scatter_reduce(0, self.images, self.estimates, "amin")
        best = self.estimates <= self._per_image_minimum()[self.images]
        chosen = (self.estimates < plan.within * lowest[self.images]) | best
        for batch in chosen.nonzero().squeeze(1).split(verifier.target_model.batch_size):
            for rows, points in self._attack(batch, plan.ascent):
                radii.submit(rows, points)

    def _per_image_minimum(self) -> Tensor:
        none = torch.full_like(self.radii.values, math.inf)
        return none.scatter_reduce(0, self.images, self.estimates, "amin")

    def _attack(self, batch: Tensor, ascent: Ascent) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the smallest point that looked wrong, for each image where it beats the known."""
        verifier, rows = self.radii.verifier, self.images[batch]
        model, clean = verifier.target_model, verifier.images[rows]
        clearance = 2 * self.radii.clearance[rows] + model.margin_noise / 2
        ball = _FollowingBall(
            verifier.threat, clean, self.estimates[batch], self.clean_margins[batch], clearance
        )
        objective = target_lead(self.targets[batch], verifier.labels[rows])
        slope = backprop(ascent.models(verifier, ball.region), objective)
        start = ball.region.project(clean + self.changes[batch])
        points = ascend(slope, ball.rule(ascent.sizes), start, len(ascent.sizes))
        with torch.no_grad():
            ball.follow(points, objective(model(points), 0))
        self.estimates[batch], self.changes[batch] = ball.radii, (points - clean).bfloat16()
        lowest = self.radii.values.scatter_reduce(0, rows, ball.best_lengths, "amin")
        better = ball.best_lengths < self.radii.values[rows]
        if len(chosen := first_of_each(rows, better & (ball.best_lengths <= lowest[rows]))):
            yield rows[chosen], ball.best_points[chosen]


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
            moved = self.region.threat.moved(self.region.project(grown), velocity, sizes[step])
            return self.region.stretch(moved)

        return rule
