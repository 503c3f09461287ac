"""The Linf threat model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unshaken.threats.norm import PIXELS, Norm, random_signs, random_square
from unshaken.threats.threat import Region


class Linf(Norm):
    """Each pixel may change by up to the budget."""

    name, order = "linf", math.inf

    def exceeds(self, change: Tensor, eps: float) -> Tensor:
        return change.abs() > eps

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def uniform(self, like: Tensor, radius: float) -> Tensor:
        return torch.empty_like(like).uniform_(-1, 1).mul_(radius)

    def projection(self, images: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        low, high = (images - eps).clamp_min_(0), (images + eps).clamp_max_(1)
        return lambda points: points.clamp(low, high)

    def square_start(self, region: Region) -> Tensor:
        """Start from vertical stripes with random signs."""
        count, channels, _, width = (images := region.centre).shape
        stripes = random_signs(images, count, channels, 1, width)
        return region.project(images + region.threat.eps * stripes)

    def square_proposal(self, region: Region, points: Tensor, side: int) -> Tensor:
        """Push a square to one side of the budget in each channel."""
        window = random_square(points, max(1, min(side, *points.shape[2:])))
        clean = region.centre[window]
        push = region.threat.eps * random_signs(points, *points.shape[:2], 1, 1)
        patch = (clean + push).clamp_(0, 1)
        # A square that already looks like this would waste the query, so send it the other way.
        same = (patch - points[window]).abs().amax(PIXELS, keepdim=True) < 1e-6
        proposal = points.clone()
        proposal[window] = (clean - push).clamp_(0, 1).where(same, patch)
        return proposal
