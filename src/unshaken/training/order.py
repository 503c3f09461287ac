"""The order of an epoch's images. It follows from the seed alone, whatever the processes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unshaken.data.augment import DRAWS
from unshaken.runtime.isolation import seed_for


@dataclass(frozen=True)
class Order:
    """An epoch has each own image once, and extra ones in between. Their rows come after."""

    own: int
    extra: int = 0
    extra_share: float = 0.0

    def batch_sizes(self, size: int) -> list[int]:
        whole, rest = divmod(self._length, size)
        sizes = [size] * whole + [rest] * (rest > 0)
        if rest == 1 and whole:  # BatchNorm cannot train on one image, so it joins the batch before
            sizes[-2:] = [size + 1]
        return sizes

    def of_epoch(self, seed: int, epoch: int) -> tuple[Tensor, Tensor]:
        """The rows in turn, and the uniform draws that augment each."""
        chance = torch.Generator().manual_seed(seed_for(seed, "order", epoch))
        rows = torch.randperm(self.own, generator=chance)
        draws = torch.rand(self.own, DRAWS, generator=chance)[rows]
        if not (needed := self._length - self.own):
            return rows, draws
        rows = torch.cat([rows, self.own + self._extra_rows(seed, epoch * needed, needed)])
        draws = torch.cat([draws, torch.rand(needed, DRAWS, generator=chance)])
        # Own images are spread evenly, so each shard and micro-batch has its share of them too.
        own_so_far = (torch.arange(len(rows) + 1, dtype=torch.float64) * self._own_share).long()
        places = (own_so_far.diff() == 0).argsort(stable=True).argsort()
        return rows[places], draws[places]

    @property
    def _own_share(self) -> float:
        return 1 - self.extra_share + 1e-12  # so that rounding never loses an image

    @property
    def _length(self) -> int:
        return math.ceil(self.own / self._own_share) if self.extra else self.own

    def _extra_rows(self, seed: int, start: int, count: int) -> Tensor:
        """A stretch of one shuffle after another, so that none repeats before all have come."""
        first, skipped = divmod(start, self.extra)
        rounds = range(first, math.ceil((start + count) / self.extra))
        seeded = (torch.Generator().manual_seed(seed_for(seed, "extra", n)) for n in rounds)
        shuffles = [torch.randperm(self.extra, generator=each) for each in seeded]
        return torch.cat(shuffles)[skipped : skipped + count]
