"""The attacks of NuAT and GAT, which also maximise the distance from the clean output."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks.base import constant
from unshaken.methods.hooks import Context, Hook
from unshaken.methods.parts.attacks import TrainingAttack
from unshaken.methods.parts.averaging import Average
from unshaken.methods.parts.schedules import Weight, is_on, weight_at
from unshaken.methods.parts.terms import Distance, distance
from unshaken.methods.step import Step
from unshaken.runtime import Network
from unshaken.settings import NonNegative, Proportion

if TYPE_CHECKING:
    from unshaken.methods.method import Method


class _Guidance(TrainingAttack):
    distance: Distance = "nuclear"
    weight: Weight | None = None
    """The weight of the distance. By default it is that of the loss's consistency term."""
    noise: NonNegative = 0.5
    """The size of the random start."""

    def weight_in(self, method: "Method") -> Weight | None:
        shared = (term.weight_of(self.distance) for term in method.loss)
        return next((weight for weight in (self.weight, *shared) if weight is not None), None)

    def passes(self, method: "Method") -> int:
        return 2 * self.gradient_steps() + 1

    def objections(self, method: "Method") -> Iterator[str]:
        if self.weight_in(method) is None:
            yield (
                "the attack takes its weight from a consistency term with the same distance, "
                "and the loss has none. Add one, or give the attack its own weight."
            )

    def _is_guided(self, step: Step) -> bool:
        return is_on(self.weight_in(step.context.method) or 0, step.clock)

    def _first_step(self, step: Step, network: Network, reference: Tensor | None) -> Tensor:
        """A step of one budget from a corner. With no reference, it is on cross-entropy alone."""
        strength = weight_at(self.weight_in(step.context.method) or 0, step.clock)

        def objective(logits: Tensor, _: int) -> Tensor:
            loss = step.attack_loss(logits)
            if reference is None:
                return loss
            return loss + strength * distance(self.distance, step, logits, reference)

        start = step.region.corner(self.noise)
        return step.pgd(start, model=network.evaluating, objective=objective)

    def _two_steps(self, step: Step, first: Network) -> Tensor:
        clean = step.images["clean"]
        reference = constant(first.evaluating, clean) if self._is_guided(step) else None
        return step.pgd(self._first_step(step, first, reference))


class Guided(_Guidance):
    """The single step of NuAT and GAT."""

    kind: Literal["guided"] = "guided"
    alternate: bool = True
    """Leave the distance out on even batches."""
    reference: Literal["train", "eval"] = "train"
    """The mode of the pass that gives the clean output."""

    def __call__(self, step: Step) -> Tensor:
        network, clock = step.network, step.clock
        resting = self.alternate and clock.branch(lambda: clock.batch % 2 == 0)
        guided, in_training = not resting and self._is_guided(step), self.reference == "train"
        reference = None
        # Even unread, a train-mode reference counts as an update of BatchNorm's statistics.
        if guided or (in_training and network.keeps_statistics):
            model = network.training if in_training else network.evaluating
            reference = constant(model, step.images["clean"])
        return self._first_step(step, network, reference if guided else None)


class TwoStep(_Guidance):
    """NuAT2: a guided step, then a step on cross-entropy."""

    kind: Literal["two-step"] = "two-step"
    first_on: Literal["live", "own-average", "delivered-average"] = "live"
    """The weights that the first step attacks, from the second epoch on."""
    decay: Proportion = 0.99
    """The decay of the attack's own average."""

    def __call__(self, step: Step) -> Tensor:
        clock, first = step.clock, step.network
        if self.first_on != "live" and clock.branch(lambda: clock.epoch > 0):
            first = step.notes.get("own average", step.context.delivered)
        return self._two_steps(step, first)

    def gradient_steps(self) -> int:
        return 2

    def build(self, context: Context) -> Hook | None:
        return _OwnAverage(context, self.decay) if self.first_on == "own-average" else None

    def objections(self, method: "Method") -> Iterator[str]:
        yield from super().objections(method)
        if self.first_on == "delivered-average" and method.averaging is None:
            yield "the attack starts on the delivered average, but there is none. Add averaging."


class _OwnAverage(Average):
    def before_attack(self, step: Step) -> None:
        step.notes["own average"] = self.network


class Hybrid(_Guidance):
    """NuAT's step, or NuAT2's two for a batch whose clean loss is suspiciously low.

    The bar, a share of the last epoch's mean clean loss, rises while the learning rate falls.
    """

    kind: Literal["hybrid"] = "hybrid"
    bar: tuple[NonNegative, NonNegative] = (0.7, 1.0)
    """The threshold at the start and at the end of the fall."""

    def __call__(self, step: Step) -> Tensor:
        clock, reference, alarmed = step.clock, step.notes["clean logits"], step.notes["alarmed"]
        clean_losses = F.cross_entropy(reference, step.labels, reduction="none")
        step.diagnostics.record("clean_loss", clean_losses)
        step.diagnostics.record("two_step_share", step.labels.new_full((), alarmed))
        if alarmed:
            return self._two_steps(step, step.network)
        guided = clock.branch(lambda: clock.batch % 2)
        return self._first_step(step, step.network, reference if guided else None)

    def build(self, context: Context) -> Hook:
        return _Detector(self, context)

    def objections(self, method: "Method") -> Iterator[str]:
        yield from super().objections(method)
        if not method.schedule.cycles:
            yield "the hybrid attack acts while a cyclic learning rate falls. Use that schedule."


class _Detector(Hook):
    """Decides before each step whether the hybrid takes two. It reads a loss from the device."""

    def __init__(self, attack: Hybrid, context: Context) -> None:
        self.attack, self.context, self.alarmed = attack, context, False

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        context, self.alarmed = self.context, False
        if context.attack is not self.attack:  # a watchdog has replaced it
            return
        logits = step.notes["clean logits"] = step.network.training(step.images["clean"])
        fall, (low, high) = context.method.schedule.fall(step.clock), self.attack.bar
        if fall is not None and context.history and "clean_loss" in context.history[-1]:
            step.share.average([loss := F.cross_entropy(logits, step.labels)])
            bar = (low + (high - low) * fall) * context.history[-1]["clean_loss"]
            self.alarmed = loss.item() < bar

    def before_attack(self, step: Step) -> None:
        step.notes["alarmed"] = step.clock.branch(lambda: self.alarmed)

    def after_epoch(self, figures: dict[str, float]) -> None:
        if "two_step_share" in figures:
            before = self.context.history[-1].get("net_epochs", 0) if self.context.history else 0
            figures["net_epochs"] = before + 1 + figures["two_step_share"]
