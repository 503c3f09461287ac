"""Update many tensors in a few kernels, using PyTorch's foreach operations."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

Scalar = float | Tensor
Pairs = Iterable[tuple[Tensor, Tensor]]
"""Each pair is a tensor to change and its source."""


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
    copies = [torch.empty_like(tensor) for tensor in tensors]
    copy(zip(copies, tensors, strict=True))
    return copies


def _by_type(pairs: Pairs) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Group the pairs by dtype, since a mixed list would take one kernel per tensor."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for tensor, source in pairs:
        ours, theirs = groups.setdefault(tensor.dtype, ([], []))
        ours.append(tensor)
        theirs.append(source)
    return iter(groups.values())
