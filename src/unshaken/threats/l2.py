"""The L2 threat model."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from unshaken.threats.norm import PIXELS, Norm, per_image, random_signs, random_square, unit_length
from unshaken.threats.threat import Region


class L2(Norm):
    """The change as a whole may have a Euclidean length of up to the budget."""

    name, order = "l2", 2

    def direction(self, gradient: Tensor) -> Tensor:
        return unit_length(gradient)

    def uniform(self, like: Tensor, radius: float) -> Tensor:
        depth = per_image(like.new_empty(len(like)).uniform_()) ** (1 / like[0].numel())
        return unit_length(torch.randn_like(like)) * (radius * depth)

    def projection(self, images: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        def project(points: Tensor) -> Tensor:
            change = points - images
            length = self.length(change).clamp_min(torch.finfo(change.dtype).tiny)
            shrink = (eps / per_image(length)).clamp_max(1)
            return torch.addcmul(images, change, shrink).clamp_(0, 1)

        return project

    def stretch(self, region: Region, points: Tensor) -> Tensor:
        change = unit_length(points - region.centre)
        room = torch.where(change > 0, 1 - region.centre, region.centre).square_()
        squared, factor = change.square() * (room > 0), per_image(change.new_zeros(len(change)))
        for _ in range(30):  # Newton's method from below, so every iterate is within the budget
            scaled = squared * factor
            spare = region.threat.eps**2 - torch.minimum(scaled, room).sum(PIXELS, keepdim=True)
            free = (squared * (scaled < room)).sum(PIXELS, keepdim=True)
            more = torch.where(free > 1e-30, spare / free, 0)
            factor = factor + more
            if (more <= 1e-4 * factor).all():
                break
        return torch.addcmul(region.centre, change, factor.sqrt()).clamp_(0, 1)

    def square_start(self, region: Region) -> Tensor:
        """Start from a five-by-five grid of bumps with random signs."""
        count, channels, height, width = (images := region.centre).shape
        side = max(1, min(height, width) // 5)
        grid = random_signs(
            images, count, channels, math.ceil(height / side), math.ceil(width / side)
        )
        change = torch.kron(grid, _bump(side).to(images))[:, :, :height, :width]
        return region.stretch(images + change)

    def square_proposal(self, region: Region, points: Tensor, side: int) -> Tensor:
        """Empty one square, and spend its part of the budget, and any spare, on another."""
        side = min(max(3, side | 1), *points.shape[2:])
        receiver, donor = random_square(points, side), random_square(points, side)
        change, channels = points - region.centre, points.shape[1]

        def mass(part: Tensor) -> Tensor:
            return part.square().sum((2, 3), keepdim=True)

        def unit(part: Tensor) -> Tensor:
            return part / mass(part).sqrt().clamp_min(1e-12)

        bump = _bump(side).to(points)
        bump = (bump.T if torch.rand(()) < 0.5 else bump) * random_signs(
            points, len(points), channels, 1, 1
        )
        shape, held = unit(unit(change[receiver]) + bump), mass(change)
        unused = (region.threat.eps**2 - held.sum(1, keepdim=True)).clamp_min(0)
        change[donor] = change[receiver] = 0
        change[receiver] = shape * (held - mass(change) + unused / channels).clamp_min(0).sqrt()
        return region.stretch(region.centre + change)


@lru_cache(maxsize=256)
def _bump(side: int) -> Tensor:
    """Return the Square attack's pattern of length 1: a peak above a trough, in square rings."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(n) - n // 2).abs() for n in (height, side))
        rings = (1 / torch.arange(1, side // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)
        values = rings[torch.maximum(down[:, None], across)]
        return values / values.norm().clamp_min(1e-12)

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return both / both.norm()
