"""Make a step's training examples, with whichever attack the method has come to."""

import torch
from torch import Tensor

from unshaken.distributed import Shard
from unshaken.errors import InputError
from unshaken.methods.boundary import BoundaryTracker
from unshaken.methods.clock import Clock
from unshaken.methods.method import Method
from unshaken.methods.parts import Hybrid
from unshaken.methods.parts.attacks import Assault, TrainingAttack
from unshaken.methods.parts.watchdog import Watch
from unshaken.methods.step import Step
from unshaken.runtime import Network


class Attacker:
    def __init__(
        self, method: Method, network: Network, guide: Network | None, images: int
    ) -> None:
        self.method, self.network, self.guide, self.images = method, network, guide, images
        self.tables: dict[str, Tensor] = {}
        """Temporal ensembling's past predictions."""
        self.watch = None
        if method.watchdog and method.attack:
            self.watch = Watch(method.watchdog, method.attack)
        self._alarmed = False
        self._keeps = method.boundary if "boundary" in method.views else None

    @property
    def attack(self) -> TrainingAttack | None:
        return self.watch.attack if self.watch else self.method.attack

    @torch.no_grad()
    def glance(
        self, images: Tensor, labels: Tensor, share: Shard, clock: Clock, usual_loss: float | None
    ) -> Tensor | None:
        """The hybrid attack's clean logits. The host reads their loss, so no recording holds it."""
        if not isinstance(hybrid := self.attack, Hybrid):
            return None
        logits, bar = self.network.training(images), hybrid.bar_at(self.method.schedule, clock)
        self._alarmed = False
        if bar is not None and usual_loss is not None:
            share.average([loss := torch.nn.functional.cross_entropy(logits, labels)])
            self._alarmed = loss.item() < bar * usual_loss
        return logits

    def make_examples(self, step: Step, glance: Tensor | None) -> None:
        method, ensembling, clock = self.method, self.method.ensembling, step.clock
        if ensembling:
            if step.index is None:
                raise InputError(
                    f"{method.name!r} keeps a table per image. With each batch, pass `index`: "
                    "the images' positions in the training set."
                )
            ensembling.remember(step, "clean", self.tables, self.images)
        if (attack := clock.branch(lambda: self.attack)) is None:
            return
        crossing = BoundaryTracker(step.labels, self._keeps)
        alarmed = glance is not None and clock.branch(lambda: self._alarmed)
        step.images["adversarial"] = attack(
            Assault(
                step, crossing, ensembling, method.consistency_weight, self.guide, glance, alarmed
            )
        )
        step.diagnostics.record("crossed_share", ~crossing.holding)
        step.diagnostics.record("crossing_step", crossing.step)
        if crossing.keep:
            step.images["boundary"] = crossing.examples(step.images["adversarial"])
            if ensembling:
                ensembling.remember(step, "boundary", self.tables, self.images)
