"""The attacks that make training examples. Sizes are in budgets, so 0.25 means eps / 4."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from unshaken.attacks.gradient import Model, Objective, ascend, backprop, default_step_size
from unshaken.attacks.rules import projected
from unshaken.methods.boundary import BoundaryTracker
from unshaken.methods.clock import Clock
from unshaken.methods.parts.schedules import Cyclic, Schedule, Weight, is_on, weight_at
from unshaken.methods.parts.terms import Distance, Ensembling, distance
from unshaken.methods.step import Step
from unshaken.runtime import Network
from unshaken.settings import Count, NonNegative, Positive, Proportion, Settings
from unshaken.threat import Region


@dataclass
class Assault:
    """One attack on one batch, with what it needs from the rest of the method."""

    step: Step
    crossing: BoundaryTracker
    ensembling: Ensembling | None
    loss_weight: Weight | None
    """The weight of the loss's consistency term, which a guided attack shares by default."""
    guide: Network | None
    """The averaged weights that a two-step attack starts on."""
    glance: Tensor | None
    """The clean logits, which the hybrid attack has seen before the step."""
    alarmed: bool
    """Their loss was suspiciously low."""

    def __post_init__(self) -> None:
        self.region: Region = self.step.threat.around(self.step.images["clean"])

    def cross_entropy(self, logits: Tensor, _: int = 0) -> Tensor:
        """What an attack climbs unless it says otherwise. Temporal ensembling enters here."""
        return self.with_ensembling(F.cross_entropy(logits, self.step.labels), logits)

    def with_ensembling(self, loss: Tensor, logits: Tensor) -> Tensor:
        if self.ensembling is None:
            return loss
        return loss + self.ensembling.penalty(self.step, "adversarial", logits)

    @torch.no_grad()
    def reference(self, model: Model) -> Tensor:
        return model(self.region.centre)

    def climb(
        self, model: Model, objective: Objective, start: Tensor, sizes: tuple[float, ...] = (1.0,)
    ) -> Tensor:
        slope = backprop(self.crossing.watching(model), objective)
        return ascend(slope, projected(self.region, sizes), start, len(sizes))


class Pgd(Settings):
    """Projected gradient steps. With one step it is FGSM, R-FGSM or FBF's attack."""

    kind: Literal["pgd"] = "pgd"
    steps: Count = 10
    size: Positive | None = None
    """By default 0.25 for ten steps or more, and 2.5 / steps for fewer."""
    start: Literal["uniform", "corner", "clean", "jitter"] = "uniform"
    noise: NonNegative = 1.0
    objective: Literal["cross-entropy", "kl"] = "cross-entropy"
    mode: Literal["eval", "train"] = "eval"

    def __call__(self, assault: Assault) -> Tensor:
        network = assault.step.network
        model = network.training if self.mode == "train" else network.evaluating
        sizes = (self.size or default_step_size(self.steps),) * self.steps
        objective = self._objective(assault, model)
        return assault.climb(model, objective, self._start(assault.region), sizes)

    def _objective(self, assault: Assault, model: Model) -> Objective:
        if self.objective == "cross-entropy":
            return assault.cross_entropy
        clean = assault.reference(model)
        return lambda logits, _: assault.with_ensembling(
            distance("kl", assault.step, logits, clean), logits
        )

    def _start(self, region: Region) -> Tensor:
        match self.start:
            case "uniform":
                return region.uniform(self.noise)
            case "corner":
                return region.corner(self.noise)
            case "jitter":  # only to leave the clean image, where KL has no gradient
                return region.centre + 0.001 * torch.randn_like(region.centre)
            case "clean":
                return region.centre


class Noisy(Settings):
    """N-FGSM (de Jorge et al., 2022): strong noise, one step, and no projection onto the budget."""

    kind: Literal["noisy"] = "noisy"
    noise: NonNegative = 2.0
    size: Positive = 1.0
    mode: Literal["eval", "train"] = "train"

    def __call__(self, assault: Assault) -> Tensor:
        network, threat, clean = assault.step.network, assault.step.threat, assault.region.centre
        model = network.training if self.mode == "train" else network.evaluating

        def unprojected(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
            return threat.moved(points, gradient, self.size).clamp_(0, 1)

        start = (clean + threat.uniform(clean, self.noise)).clamp_(0, 1)
        slope = backprop(assault.crossing.watching(model), assault.cross_entropy)
        return ascend(slope, unprojected, start, 1)


class Guidance(Settings):
    """Attacks that also climb the distance from the clean output, from a random corner."""

    distance: Distance = "nuclear"
    weight: Weight | None = None
    """By default the weight of the loss's consistency term."""
    noise: NonNegative = 0.5

    def _weight(self, assault: Assault) -> Weight:
        weight = assault.loss_weight if self.weight is None else self.weight
        assert weight is not None  # a Method without either is refused
        return weight

    def _first_step(self, assault: Assault, network: Network, reference: Tensor | None) -> Tensor:
        """A step of one budget, on cross-entropy alone when there is no reference."""
        strength = weight_at(self._weight(assault), assault.step.clock)
        gap = partial(distance, self.distance, assault.step)

        def objective(logits: Tensor, _: int) -> Tensor:
            loss = assault.cross_entropy(logits)
            return loss if reference is None else loss + strength * gap(logits, reference)

        return assault.climb(network.evaluating, objective, assault.region.corner(self.noise))

    def _two_steps(self, assault: Assault, first: Network) -> Tensor:
        guided = is_on(self._weight(assault), assault.step.clock)
        reference = assault.reference(first.evaluating) if guided else None
        halfway = self._first_step(assault, first, reference)
        return assault.climb(assault.step.network.evaluating, assault.cross_entropy, halfway)


class Guided(Guidance):
    """The single step of NuAT and GAT."""

    kind: Literal["guided"] = "guided"
    alternate: bool = True
    """Leave the distance out on even batches."""
    reference: Literal["train", "eval"] = "train"

    def __call__(self, assault: Assault) -> Tensor:
        network, clock = assault.step.network, assault.step.clock
        resting = self.alternate and clock.branch(lambda: clock.batch % 2 == 0)
        guided = not resting and is_on(self._weight(assault), clock)
        in_training = self.reference == "train"
        reference = None
        # Even unread, a train-mode reference counts as an update of BatchNorm's statistics.
        if guided or (in_training and network.keeps_statistics):
            reference = assault.reference(network.training if in_training else network.evaluating)
        return self._first_step(assault, network, reference if guided else None)


class TwoStep(Guidance):
    """NuAT2: a guided step, then a step on cross-entropy."""

    kind: Literal["two-step"] = "two-step"
    first_on: Literal["live", "own-average", "delivered-average"] = "live"
    """The weights that the first step attacks, from the second epoch on."""
    decay: Proportion = 0.99
    """Of the attack's own average."""

    def __call__(self, assault: Assault) -> Tensor:
        live, clock = assault.step.network, assault.step.clock
        later = assault.guide is not None and clock.branch(lambda: clock.epoch > 0)
        return self._two_steps(assault, assault.guide or live if later else live)


class Hybrid(Guidance):
    """NuAT's step, or NuAT2's two for a batch whose clean loss is suspiciously low.

    The bar, a share of the last epoch's mean clean loss, rises while the learning rate falls.
    """

    kind: Literal["hybrid"] = "hybrid"
    bar: tuple[NonNegative, NonNegative] = (0.7, 1.0)

    def __call__(self, assault: Assault) -> Tensor:
        step, clock, reference = assault.step, assault.step.clock, assault.glance
        assert reference is not None
        clean_losses = F.cross_entropy(reference, step.labels, reduction="none")
        step.diagnostics.record("clean_loss", clean_losses)
        step.diagnostics.record("two_step_share", step.labels.new_full((), assault.alarmed))
        if assault.alarmed:
            return self._two_steps(assault, step.network)
        guided = clock.branch(lambda: clock.batch % 2)
        return self._first_step(assault, step.network, reference if guided else None)

    def bar_at(self, schedule: Schedule, clock: Clock) -> float | None:
        assert isinstance(schedule, Cyclic)  # a Method with any other is refused
        fall, (low, high) = schedule.fall(clock), self.bar
        return None if fall is None else low + (high - low) * fall


TrainingAttack = Annotated[Pgd | Noisy | Guided | TwoStep | Hybrid, Field(discriminator="kind")]
