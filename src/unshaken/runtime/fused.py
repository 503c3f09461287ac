"""Arithmetic on many tensors in a few kernels, by a number that may itself be on the device."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

Scalar = float | Tensor
Pairs = Iterable[tuple[Tensor, Tensor]]
"""Each is a tensor to change, and its source."""


@torch.no_grad()
def blend(pairs: Pairs, share: Scalar) -> None:
    """Move each tensor this share of the way to its source."""
    for ours, theirs in _by_type(pairs):
        if isinstance(share, Tensor):  # the fused lerp takes only a number
            way = torch._foreach_sub(theirs, ours)
            torch._foreach_mul_(way, share)
            torch._foreach_add_(ours, way)
        else:
            torch._foreach_lerp_(ours, theirs, share)


@torch.no_grad()
def copy(pairs: Pairs) -> None:
    for ours, theirs in _by_type(pairs):
        torch._foreach_copy_(ours, theirs)


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    twins = [torch.empty_like(tensor) for tensor in tensors]
    copy(zip(twins, tensors, strict=True))
    return twins


def _by_type(pairs: Pairs) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """A list of mixed types would take a kernel for each tensor."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for tensor, source in pairs:
        ours, theirs = groups.setdefault(tensor.dtype, ([], []))
        ours.append(tensor)
        theirs.append(source)
    return iter(groups.values())
