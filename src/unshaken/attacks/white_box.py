"""The named gradient attacks. Each chooses a starting point, an objective and a step rule."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from unshaken import losses
from unshaken.attacks import rules
from unshaken.attacks.base import Attack, Attempt, constant
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.blur import fading_widths
from unshaken.attacks.gradient import Model, Objective, ascend, backprop
from unshaken.attacks.pgd import equal_steps, pgd
from unshaken.parsing import Budget
from unshaken.settings import Count, NonNegative, Number, Positive, Proportion, Whole
from unshaken.threats import Region


def _cross_entropy(labels: Tensor) -> Objective:
    return lambda logits, _: losses.cross_entropy(logits, labels)


def _probability_margin(logits: Tensor, labels: Tensor) -> Tensor:
    return -losses.margin(logits.softmax(1), labels)


def _step_decay(first: float, factor: float, drops: Sequence[float], steps: int) -> list[float]:
    return [first / factor ** sum(step / steps >= at for at in drops) for step in range(steps)]


class IFgsm(Attack):
    """Equal steps that add up to one budget, from the clean image."""

    steps: Count = 7
    """The number of steps, each of eps / steps."""

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        sizes = equal_steps(self.steps, 1 / self.steps)
        return pgd(model, _cross_entropy(labels), region, region.centre, sizes)


class Fgsm(IFgsm):
    """One step of the whole budget (Goodfellow et al., 2015)."""

    steps: Literal[1] = 1
    """Always 1. For more steps, use `IFgsm`."""


class Pgd(Attack):
    """Projected gradient ascent from a random start (Madry et al., 2018)."""

    steps: Count = 20
    """The number of gradient steps."""
    step_size: Budget | None = None
    """By default eps / 4 for ten steps or more, and 2.5 eps / steps for fewer."""
    random_start: bool = True
    """Start from a random point within the budget. If false, start from the clean image."""
    loss: Literal["cross-entropy", "margin"] = "cross-entropy"
    """The loss to ascend. `margin` is the best wrong logit minus the true one."""
    target: Literal["least-likely", "random"] | None = None
    """Aim at the least likely wrong class, or at a random one. By default any will do."""
    blur: NonNegative = 0.0
    """1 gives the standard suite's blurred gradient, which is harder to mislead."""

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        eps, objective = region.threat.eps, self._objective(model, region, labels)
        size = self.step_size / eps if self.step_size is not None and eps else None
        start = region.uniform() if self.random_start else region.centre
        widths = fading_widths(region, self.steps, self.blur) if self.blur else ()
        return pgd(model, objective, region, start, equal_steps(self.steps, size), widths)

    def _objective(self, model: Model, region: Region, labels: Tensor) -> Objective:
        def loss(logits: Tensor, classes: Tensor) -> Tensor:
            if self.loss == "margin":
                return -losses.margin(logits, classes)
            return losses.cross_entropy(logits, classes)

        if self.target is None:
            return lambda logits, _: loss(logits, labels)
        clean = constant(model, region.centre)
        preference = -clean if self.target == "least-likely" else torch.rand_like(clean)
        targets = losses.without(preference, labels).argmax(1)
        return lambda logits, _: -loss(logits, targets)


class Gama(Attack):
    """The probability margin, guided at first by a change in output (Sriramanan et al., 2020)."""

    steps: Count = 100
    """The number of gradient steps."""
    weight: NonNegative = 50.0
    """The first weight of the guidance, which is the squared change in the probabilities."""
    fade: Annotated[Proportion, Field(gt=0)] = 0.25
    """The share of the steps over which the guidance falls to zero."""
    size: Positive = 2.0
    """The size of the first steps, as a multiple of eps."""
    drops: tuple[Proportion, ...] = (0.6, 0.85)
    """The shares of the steps after which the size is divided by 10, or by 5 in `GamaFw`."""
    reference: Literal["start", "clean"] = "start"
    """Measure the change in output from the random start, or from the clean image."""

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        start = region.corner()
        reference = constant(model, start if self.reference == "start" else region.centre)

        def objective(logits: Tensor, step: int) -> Tensor:
            weight = self.weight * max(0.0, 1 - step / (self.fade * self.steps))
            guidance = losses.squared_distance(logits, reference)
            return _probability_margin(logits, labels) + weight * guidance

        return self.maximise(model, objective, region, start)

    def maximise(self, model: Model, objective: Objective, region: Region, start: Tensor) -> Tensor:
        return pgd(
            model, objective, region, start, _step_decay(self.size, 10, self.drops, self.steps)
        )


class GamaFw(Gama):
    """GAMA with Frank-Wolfe steps."""

    size: Annotated[Proportion, Field(gt=0)] = 0.5
    """The share of the way to the ball's best vertex that the first steps move."""

    def maximise(self, model: Model, objective: Objective, region: Region, start: Tensor) -> Tensor:
        rule = rules.frank_wolfe(region, _step_decay(self.size, 5, self.drops, self.steps))
        return ascend(backprop(model, objective), rule, start, self.steps)


class Nuclear(Attack):
    """An attack adapted to NuAT: a loss plus the nuclear norm of the change in logits."""

    weight: Number = 5.0
    """The weight of the nuclear norm."""
    loss: Literal["cross-entropy", "margin"] = "cross-entropy"
    """The loss that the nuclear norm is added to. `margin` is that of the probabilities."""
    fading: bool = False
    """Use GAMA's start, steps and fading weight, in place of PGD with a constant weight."""
    steps: Count | None = None
    """By default 20, or 100 when fading."""

    @property
    def _steps(self) -> int:
        return self.steps or (100 if self.fading else 20)

    def passes(self) -> float:
        return 2 * self._steps * self.restarts

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        steps = self._steps
        gama, clean = Gama(steps=steps), constant(model, region.centre)
        loss = _probability_margin if self.loss == "margin" else losses.cross_entropy

        def objective(logits: Tensor, step: int) -> Tensor:
            left = max(0.0, 1 - step / (gama.fade * steps)) if self.fading else 1.0
            change = losses.nuclear_norm(logits, clean)
            return loss(logits, labels).mean() + left * self.weight * change

        if self.fading:
            return gama.maximise(model, objective, region, region.corner())
        return pgd(model, objective, region, region.uniform(), equal_steps(steps))


class Apgd(Attack):
    """PGD that tunes its own step size (Croce and Hein, 2020)."""

    steps: Count = 100
    """The number of gradient steps, for each target if there are any."""
    loss: Literal["cross-entropy", "dlr"] = "cross-entropy"
    """The loss without `targets`. `dlr` is the difference of logits ratio."""
    targets: Annotated[Whole, Field(ge=0)] = 0
    """Attack this many of the likeliest wrong classes in turn, with DLR: AutoAttack's APGD-T."""

    def passes(self) -> float:
        return super().passes() * max(1, self.targets)

    def attempts(self) -> Iterator[Attempt]:
        for rank in range(self.targets) or [None]:
            yield partial(self.once, rank=rank)

    def once(self, model: Model, region: Region, labels: Tensor, rank: int | None = None) -> Tensor:
        targets = None
        if rank is not None:
            clean = losses.without(constant(model, region.centre), labels)
            if rank >= clean.shape[1] - 1:
                return region.centre
            targets = clean.argsort(1, descending=True)[:, rank]

        def objective(logits: Tensor, _: int) -> Tensor:
            if targets is None and self.loss == "cross-entropy":
                return losses.cross_entropy(logits, labels)
            return losses.logit_ratio(logits, labels, targets)

        best_point = BestPoint(model, region.centre, labels)
        rule = rules.ApgdRule(region, self.steps)
        best_point.query(
            ascend(backprop(best_point, objective), rule, region.uniform(), self.steps)
        )
        return best_point.points
