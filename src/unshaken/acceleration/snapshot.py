"""Try a step, see what it changed, and take it back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from unshaken.runtime.isolation import random_state, set_random_state


class Snapshot:
    """This copies tensors and the random state. Tensors created later are restored to zero."""

    def __init__(self, state: Callable[[], list[Tensor]], device: torch.device) -> None:
        self._state, self._device, self._random = state, device, random_state(device)
        self._kept = {id(tensor): (tensor, tensor.detach().clone()) for tensor in state()}

    @torch.no_grad()
    def changes(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the changes of the weights and of the rest apart, as the rest would dominate."""
        weights, others = list[Tensor](), list[Tensor]()
        for now, before in self._kept.values():
            if now.is_floating_point():
                change = (now - before).nan_to_num_(0, 0, 0)
                (weights if isinstance(now, nn.Parameter) else others).append(change)
        return weights, others

    @torch.no_grad()
    def restore(self) -> None:
        """Restore the tensors in place, since a recorded graph refers to them by address."""
        for tensor in self._state():
            if id(tensor) in self._kept:
                tensor.copy_(self._kept[id(tensor)][1])
            else:
                tensor.zero_()
        set_random_state(self._random, self._device)


def gap(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the relative L2 error, treating each list as one long vector."""
    errors = [ours.float() - theirs.float() for ours, theirs in zip(found, expected, strict=True)]
    error, size = (
        sum(float(t.float().norm()) ** 2 for t in each) ** 0.5 for each in (errors, expected)
    )
    return error / max(size, 1e-30)


def check_alike(
    found: Sequence[Tensor], expected: Sequence[Tensor], what: str, tolerance: float
) -> None:
    if not (share := gap(found, expected)) <= tolerance:
        raise RuntimeError(f"{what} differs from the plain one by {share:.0%}")
