"""Train with a cheap attack for as long as it is nearly as good as a strong one, and no longer."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import TYPE_CHECKING, Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from unshaken import losses
from unshaken.attacks.blur import fading_widths
from unshaken.attacks.pgd import equal_steps, pgd
from unshaken.methods.hooks import Context, Hook, Part, State
from unshaken.methods.parts.attacks import Pgd
from unshaken.methods.parts.optimisers import moments
from unshaken.methods.step import Step
from unshaken.runtime import Network, fused, load_state
from unshaken.settings import Count, Proportion

if TYPE_CHECKING:
    from unshaken.methods.method import Method

AUDIT_STEPS, AUDIT_IMAGES = 6, 48


class Watchdog(Part):
    """Compares the training attack with a stronger one now and then, and replaces it if needed.

    The attack's shortfall is the share that it misses of the stronger one's rise in the loss.
    """

    stronger: Annotated[tuple[Pgd, ...], Field(min_length=1)]
    """The attacks to move on to, in order."""
    every: Count = 32
    """The number of steps between two audits."""
    begins: Proportion = 1.0
    """In a warm-up, audits begin once the budget has grown to this share of its size."""
    tolerance: Proportion = 0.28
    """A lasting shortfall above this brings in the next attack."""
    collapse: Proportion = 0.5
    """A single shortfall above this also takes the weights back to the last sound audit."""

    def build(self, context: Context) -> Hook:
        return _WatchdogHook(self, context)

    def objections(self, method: "Method") -> Iterator[str]:
        if method.attack is None:
            yield "the watchdog audits an attack, and there is none. Set watchdog to null."


class _WatchdogHook(Hook):
    def __init__(self, watchdog: Watchdog, context: Context) -> None:
        self.watchdog, self.context = watchdog, context
        self.attacks = (context.attack, *watchdog.stronger)
        self.level = self.rollbacks = 0
        self.shortfall = 0.0  # smoothed over audits
        self.sound_weights: dict[str, Tensor] = {}
        self.sound_averages: list[dict[str, Tensor]] = []

    def after_attack(self, step: Step) -> None:
        if step.clock.branch(self._audit_is_due):
            step.notes["shortfall"] = audit(step)

    def after_step(self, step: Step) -> None:
        if "shortfall" not in step.notes:
            return
        shortfall = step.notes["shortfall"].item()
        self.shortfall = (self.shortfall + shortfall) / 2
        collapsed = shortfall > self.watchdog.collapse and bool(self.sound_weights)
        if collapsed:
            self._roll_back()
        elif shortfall < 0.75 * self.watchdog.collapse or not self.sound_weights:
            self.sound_weights = _copy_of(step.network)
            self.sound_averages = [*map(_copy_of, self.context.averages)]
        if collapsed or self.shortfall > self.watchdog.tolerance:
            self.level, self.shortfall = self.level + 1, 0.0
            self.context.attack = self.attacks[self.level]

    def after_epoch(self, figures: dict[str, float]) -> None:
        figures |= {"attack_level": self.level, "rollbacks": self.rollbacks}

    def state_dict(self) -> State:
        names = "level", "rollbacks", "shortfall", "sound_weights", "sound_averages"
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)
        self.context.attack = self.attacks[self.level]

    def _audit_is_due(self) -> bool:
        clock, can_escalate = self.context.clock, self.level + 1 < len(self.attacks)
        share = self.context.method.budget_share(clock.progress)
        warm = share > 0 and share >= self.watchdog.begins
        return warm and can_escalate and clock.step % self.watchdog.every == 0

    def _roll_back(self) -> None:
        # An average that has begun since then holds only unsound steps, so it starts again.
        kept = chain([self.sound_weights], self.sound_averages, repeat(self.sound_weights))
        for network, weights in zip(
            (self.context.network, *self.context.averages), kept, strict=False
        ):
            load_state(network.module, weights)
        self.rollbacks += 1
        for moment in moments(self.context.optimiser):  # they lead back into the collapse
            moment.zero_()


def _copy_of(network: Network) -> dict[str, Tensor]:
    state = network.module.state_dict()
    return dict(zip(state, fused.clones([*state.values()]), strict=True))


def audit(step: Step) -> Tensor:
    """The shortfall of this step's examples."""
    count = max(2, AUDIT_IMAGES // step.share.world.size)
    rows = slice(min(count, step.network.runtime.micro_batch_size or count))
    model, labels = step.network.evaluating, step.labels[rows]
    clean, cheap = (step.images[view][rows] for view in ("clean", "adversarial"))
    # A graph freezes the blur's widths, so they are those of the full budget, also in a warm-up.
    widths = fading_widths(step.context.threat.around(clean), AUDIT_STEPS, 1)
    region, sizes = step.threat.around(clean), equal_steps(AUDIT_STEPS)
    with step.network.uncompiled():  # each width of the blur would be compiled anew
        strong = pgd(
            model,
            lambda z, _: losses.cross_entropy(z, labels),
            region,
            region.uniform(),
            sizes,
            widths,
        )
        with torch.no_grad():
            logits = model(torch.cat([clean, cheap, strong]))
    means = F.cross_entropy(logits, labels.repeat(3), reduction="none").view(3, -1).mean(1)
    step.share.average([means])
    base, reached, possible = means
    # Harm too small to matter, as on an untrained network, is not worth a stronger attack.
    return (possible - reached) / (possible - base).clamp_min(0.1)
