"""Try a step, see what it changed, and take it back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from unshaken.runtime.isolation import random_state, set_random_state


class Snapshot:
    """Of some tensors and the random state. One that joins later counts as having been zero."""

    def __init__(self, state: Callable[[], list[Tensor]], device: torch.device) -> None:
        self._state, self._device, self._random = state, device, random_state(device)
        self._kept = {id(tensor): (tensor, tensor.detach().clone()) for tensor in state()}

    @torch.no_grad()
    def change(self) -> list[Tensor]:
        floats = (pair for pair in self._kept.values() if pair[0].is_floating_point())
        return [(now - before).nan_to_num_(0, 0, 0) for now, before in floats]

    @torch.no_grad()
    def restore(self) -> None:
        """In place, since a recording knows each tensor by its address."""
        for tensor in self._state():
            if id(tensor) in self._kept:
                tensor.copy_(self._kept[id(tensor)][1])
            else:
                tensor.zero_()
        set_random_state(self._random, self._device)


def check_alike(
    found: Sequence[Tensor], expected: Sequence[Tensor], what: str, tolerance: float
) -> None:
    """As one long vector. Rounding alone flips some of an attack's signs, so nothing is exact."""
    gaps = [ours.float() - theirs.float() for ours, theirs in zip(found, expected, strict=True)]
    gap, size = (
        sum(float(t.float().norm()) ** 2 for t in each) ** 0.5 for each in (gaps, expected)
    )
    if not gap <= tolerance * size:
        raise RuntimeError(f"{what} differs from the plain one by {gap / max(size, 1e-30):.0%}")
