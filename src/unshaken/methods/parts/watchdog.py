"""Train with a cheap attack for as long as it is nearly as good as a strong one, and no longer."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from unshaken.attacks import white_box
from unshaken.methods.clock import Clock
from unshaken.methods.parts.attacks import Pgd, TrainingAttack
from unshaken.methods.step import Step
from unshaken.settings import Count, Proportion, Settings

AUDIT = white_box.Pgd(steps=6, blur=1)
AUDIT_IMAGES = 48


class Watchdog(Settings):
    """Audits the attack now and then. Its shortfall is the share it misses of the audit's harm."""

    stronger: Annotated[tuple[Pgd, ...], Field(min_length=1)]
    """The attacks to move on to, in order."""
    every: Count = 32
    tolerance: Proportion = 0.28
    """A lasting shortfall above this brings in the next attack."""
    collapse: Proportion = 0.5
    """A single shortfall above this also takes the weights back to the last sound audit."""


class Watch:
    """A watchdog's state in one run."""

    def __init__(self, watchdog: Watchdog, first: TrainingAttack) -> None:
        self.watchdog = watchdog
        self.attacks = (first, *watchdog.stronger)
        self.level = self.rollbacks = 0
        self.shortfall = 0.0  # smoothed over audits
        self.sound_weights: dict[str, Tensor] = {}

    @property
    def attack(self) -> TrainingAttack:
        return self.attacks[self.level]

    def due(self, clock: Clock) -> bool:
        return self.level + 1 < len(self.attacks) and clock.step % self.watchdog.every == 0

    def judge(self, shortfall: float, model: nn.Module) -> bool:
        """After an audited step. Returns whether the weights were taken back."""
        self.shortfall = (self.shortfall + shortfall) / 2
        collapsed = shortfall > self.watchdog.collapse and bool(self.sound_weights)
        if collapsed:
            model.load_state_dict(self.sound_weights)
            self.rollbacks += 1
        elif shortfall < 0.75 * self.watchdog.collapse or not self.sound_weights:
            self.sound_weights = {key: value.clone() for key, value in model.state_dict().items()}
        if collapsed or self.shortfall > self.watchdog.tolerance:
            self.level, self.shortfall = self.level + 1, 0.0
        return collapsed

    def state_dict(self) -> dict[str, Any]:
        return {k: getattr(self, k) for k in ("level", "rollbacks", "shortfall", "sound_weights")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def audit(step: Step) -> Tensor:
    """The shortfall of this step's examples."""
    count = max(2, AUDIT_IMAGES // step.share.world.size)
    rows = slice(min(count, step.network.runtime.micro_batch_size or count))
    model, labels = step.network.evaluating, step.labels[rows]
    clean, cheap = (step.images[view][rows] for view in ("clean", "adversarial"))
    with step.network.uncompiled():  # each width of the blur would be compiled anew
        strong = AUDIT(model, clean, labels, step.threat)
        with torch.no_grad():
            logits = model(torch.cat([clean, cheap, strong]))
    means = F.cross_entropy(logits, labels.repeat(3), reduction="none").view(3, -1).mean(1)
    step.share.average([means])
    base, reached, possible = means
    # Harm too small to matter, as on an untrained network, is not worth a stronger attack.
    return (possible - reached) / (possible - base).clamp_min(0.1)
