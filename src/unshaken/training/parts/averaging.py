"""An exponential moving average of the weights, and of BatchNorm's statistics with them."""

import torch

from unshaken.runtime import Network, duplicate
from unshaken.settings import Settings, Share
from unshaken.training.clock import Clock

# A short run lowers the decay until it is this many horizons long, and so forgets its start.
HORIZONS = 8


class Averaging(Settings):
    decay: Share = 0.9998


class Average:
    def __init__(self, live: Network, decay: float) -> None:
        self.decay = decay
        self.network = Network(duplicate(live.module).eval(), live.runtime)
        self._live = live.module

    @torch.no_grad()
    def update(self, clock: Clock) -> None:
        rate = clock.value(lambda: min(1.0, max(1 - self.decay, HORIZONS / clock.total_steps)))
        averaged, live = self.network.module, self._live
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = [
            *zip(averaged.parameters(), live.parameters(), strict=True)
        ]
        for (name, kept), current in zip(averaged.named_buffers(), live.buffers(), strict=True):
            if "running_" in name and kept.is_floating_point():
                pairs.append((kept, current))
            elif kept.is_floating_point():  # a mask may hold infinities, which have no average
                kept.copy_(kept.lerp(current, rate).where(kept != current, current))
            else:
                kept.copy_(current)
        ours, theirs = map(list, zip(*pairs, strict=True))
        if isinstance(rate, torch.Tensor):  # the fused lerp takes only a number
            torch._foreach_add_(ours, torch._foreach_mul(torch._foreach_sub(theirs, ours), rate))
        else:
            torch._foreach_lerp_(ours, theirs, rate)
