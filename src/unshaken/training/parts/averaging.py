"""An exponential moving average of the weights, and of BatchNorm's statistics with them."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from unshaken.runtime import Network, duplicate, fused
from unshaken.settings import Settings, Share
from unshaken.training.clock import Clock

# A short run lowers the decay until it is this many horizons long, and so forgets its start.
HORIZONS = 8
EARLIEST_ONSET, ONSET_EPOCHS = 10, 3  # the gap is a mean over the last few, since it is noisy
LATEST_ONSET = 0.2  # of the highest learning rate: below it, little is left to go wrong

History = Sequence[Mapping[str, float]]


class Averaging(Settings):
    decay: Share = 0.9998
    gap: Share | None = None
    """Wait until training accuracy is this far above the validation images' robust accuracy.

    From then on the learning rate stays up. The average settles the weights as its fall would have,
    but without fitting the training images ever closer.
    """

    def onset(self, history: History) -> int | None:
        """The number of epochs before the average begins, or None if it is still to wait."""
        if self.gap is None:
            return 0
        gaps = [row["train_accuracy"] - row["val_robust_accuracy"] for row in history]
        rates = [row["lr"] for row in history]
        for done in range(EARLIEST_ONSET, len(history) + 1):
            in_time = rates[done - 1] >= LATEST_ONSET * max(rates[:done])
            if in_time and fmean(gaps[done - ONSET_EPOCHS : done]) > self.gap:
                return done
        return None


class Average:
    def __init__(self, live: Network, averaging: Averaging) -> None:
        self.averaging = averaging
        self.network = Network(duplicate(live.module).eval(), live.runtime)
        self._live = live.module
        self.follow([])

    def follow(self, history: History) -> None:
        """Before each epoch, with the validated ones so far."""
        self.onset = self.averaging.onset(history)
        self.least_lr = history[self.onset - 1]["lr"] if self.onset else 0.0

    def _rate(self, clock: Clock) -> float:
        """A late average starts as the plain mean, so that it holds nothing from before."""
        steps = (clock.epoch - self.onset) * clock.batches + clock.batch if self.onset else math.inf
        return min(
            1.0, max(1 - self.averaging.decay, HORIZONS / clock.total_steps, 1 / (1 + steps))
        )

    @torch.no_grad()
    def update(self, clock: Clock) -> None:
        if clock.branch(lambda: self.onset is None):
            return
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
