"""An exponential moving average of the weights, and of BatchNorm's statistics with them."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unshaken.runtime import Network, duplicate, fused
from unshaken.settings import Settings, Share, Whole
from unshaken.training.clock import Clock

# A short run lowers the decay until it is this many horizons long, and so forgets its start.
HORIZONS = 8


class Averaging(Settings):
    decay: Share = 0.9998
    after: Annotated[Whole, Field(ge=0)] = 0
    """Epochs to wait. Until then the live weights are delivered, and from then on not validated."""
    lr_floor: Share = 0.0
    """The share of the learning rate that its schedule cannot take away, from three times `after`.

    Averaging settles the weights as a falling rate would, but without fitting the images' noise.
    """

    def lifted(self, scheduled: float, clock: Clock) -> float:
        grown = (clock.epochs_done / self.after - 1) / 2 if self.after else 1
        return scheduled + (1 - scheduled) * self.lr_floor * min(1, max(0, grown))

    def has_begun(self, clock: Clock) -> bool:
        return not self.after or clock.epochs_done > self.after

    def rate(self, clock: Clock) -> float:
        """A late average starts as the plain mean, so that it holds nothing from before."""
        plain = 1 / (1 + (clock.epochs_done - self.after) * clock.batches) if self.after else 0
        return min(1.0, max(1 - self.decay, HORIZONS / clock.total_steps, plain))


class Average:
    def __init__(self, live: Network, averaging: Averaging) -> None:
        self.averaging = averaging
        self.network = Network(duplicate(live.module).eval(), live.runtime)
        self._live = live.module

    @torch.no_grad()
    def update(self, clock: Clock) -> None:
        if clock.branch(lambda: clock.epoch < self.averaging.after):
            return
        rate = clock.value(lambda: self.averaging.rate(clock))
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
