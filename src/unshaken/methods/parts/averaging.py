"""An exponential moving average of the weights, and of BatchNorm's statistics with them."""

import torch
from torch import Tensor

from unshaken.methods.clock import Clock
from unshaken.methods.hooks import Context, Hook, Part, State
from unshaken.methods.step import Step
from unshaken.runtime import Network, duplicate, fused, load_state
from unshaken.settings import Proportion

# A short run lowers the decay until it is this many horizons long, and so forgets its start.
HORIZONS = 8


class Averaging(Part):
    """Deliver a moving average of the weights."""

    decay: Proportion = 0.9998
    """The share of the average that each step keeps. A short run lowers it."""

    def build(self, context: Context) -> Hook:
        average = Average(context, self.decay)
        context.delivered, context.validates_live = average.network, True
        return average


class Average(Hook):
    """A copy of the network that moves a little towards the live weights after each step."""

    def __init__(self, context: Context, decay: float, epochs_before: int = 0) -> None:
        self.decay, self.epochs_before, self._live = decay, epochs_before, context.network.module
        self.network = Network(duplicate(self._live).eval(), context.network.runtime)
        context.averages.append(self.network)

    def after_update(self, step: Step) -> None:
        self.update(step.clock)

    def state_dict(self) -> State:
        return self.network.module.state_dict()

    def load_state_dict(self, state: State) -> None:
        load_state(self.network.module, state)

    def _rate(self, clock: Clock) -> float:
        rate = max(1 - self.decay, HORIZONS / clock.total_steps)
        if self.epochs_before:  # a late average starts as the plain mean of the steps since
            steps = (clock.epoch - self.epochs_before) * clock.batches + clock.batch + 1
            rate = max(rate, 1 / steps)
        return min(1.0, rate)

    @torch.no_grad()
    def update(self, clock: Clock) -> None:
        rate = clock.value(lambda: self._rate(clock))
        averaged, live = self.network.module, self._live
        blended: list[tuple[Tensor, Tensor]] = [
            *zip(averaged.parameters(), live.parameters(), strict=True)
        ]
        copied: list[tuple[Tensor, Tensor]] = []
        for (name, kept), current in zip(averaged.named_buffers(), live.buffers(), strict=True):
            if not kept.is_floating_point():
                copied.append((kept, current))
            elif "running_" in name:
                blended.append((kept, current))
            else:  # a mask may hold infinities, which have no average
                kept.copy_(kept.lerp(current, rate).where(kept != current, current))
        fused.blend(blended, rate)
        fused.copy(copied)
