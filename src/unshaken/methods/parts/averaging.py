"""An exponential moving average of the weights, and of BatchNorm's statistics with them."""

import torch
from torch import Tensor

from unshaken.methods.clock import Clock
from unshaken.runtime import Network, duplicate, fused
from unshaken.settings import Proportion, Settings

# A short run lowers the decay until it is this many horizons long, and so forgets its start.
HORIZONS = 8


class Averaging(Settings):
    decay: Proportion = 0.9998


class Average:
    def __init__(self, live: Network, decay: float, epochs_before: int = 0) -> None:
        self.decay, self.epochs_before = decay, epochs_before
        self.network = Network(duplicate(live.module).eval(), live.runtime)
        self._live = live.module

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
