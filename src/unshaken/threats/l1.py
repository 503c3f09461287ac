"""The L1 threat model. Its best changes push a few pixels as far as they go."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unshaken.threats.norm import PIXELS, Norm, per_image, random_signs, random_square
from unshaken.threats.threat import Region

HALVINGS = 24
SPREAD = 0.01  # of the pixels share a step that does not know how far each may move
STRIDE = 2.5  # how far a step of size 1 pushes the steepest pixel; from 1.5 to 5 does as well


class L1(Norm):
    """The sizes of all pixels' changes may add up to the budget."""

    name, order = "l1", 1
    favours_few_pixels = True

    def direction(self, gradient: Tensor) -> Tensor:
        sizes = gradient.abs().flatten(1)
        least = sizes.topk(math.ceil(SPREAD * sizes.shape[1])).values[:, -1]
        signs = gradient.sign() * (gradient.abs() >= per_image(least))
        return signs / per_image(self.length(signs)).clamp_min(1)

    def vertex(self, region: Region, gradient: Tensor) -> Tensor:
        """Spend the budget on the steepest pixels in turn, each up to 0 or 1."""
        room = (1 - region.centre).where(gradient > 0, region.centre)
        room = room.flatten(1) * (gradient != 0).flatten(1)
        order = gradient.abs().flatten(1).argsort(1, descending=True)
        ranked = room.gather(1, order)
        left = (region.threat.eps - (ranked.cumsum(1) - ranked).view_as(gradient)).flatten(1)
        spent = left.clamp_min(0).minimum(ranked)
        return region.centre + gradient.sign() * room.scatter(1, order, spent).view_as(gradient)

    def moved(self, region: Region, points: Tensor, gradient: Tensor, size: Any) -> Tensor:
        """Step so far along the gradient that the projection keeps only its steepest pixels."""
        room = (1 - region.centre).where(gradient > 0, region.centre)
        steepest = (gradient.abs() * (room > 0.01)).amax(PIXELS, keepdim=True)
        eps = region.threat.eps
        stride = STRIDE * size * (eps.clamp_max(1) if isinstance(eps, Tensor) else min(1, eps))
        return points + (gradient / steepest).nan_to_num_(0, 1, -1) * stride

    def uniform(self, like: Tensor, radius: float) -> Tensor:
        sizes, unspent = torch.empty_like(like).exponential_(), like[:, :1, :1, :1].clone()
        total = sizes.sum(PIXELS, keepdim=True) + unspent.exponential_()
        return random_signs(like, *like.shape) * sizes / total * radius

    def corner(self, like: Tensor, radius: float) -> Tensor:
        return self.direction(torch.randn_like(like)) * radius

    def projection(self, images: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        """Project onto the ball and [0, 1] together: shrink every change alike, and clip it."""

        def project(points: Tensor) -> Tensor:
            change = points - images
            sizes, room = change.abs(), (1 - images).where(change > 0, images)

            def shrunk(by: Tensor) -> Tensor:
                return (sizes - by).clamp_min_(0).clamp_max_(room)

            high = sizes.amax(PIXELS, keepdim=True)
            high = high * (shrunk(low := torch.zeros_like(high)).sum(PIXELS, keepdim=True) > eps)
            for _ in range(HALVINGS if high.device.type != "cpu" or high.any() else 0):
                over = shrunk(middle := (low + high) / 2).sum(PIXELS, keepdim=True) > eps
                low, high = middle.where(over, low), high.where(over, middle)
            return torch.addcmul(images, change.sign(), shrunk(high)).clamp_(0, 1)

        return project

    def square_start(self, region: Region) -> Tensor:
        return region.vertex(torch.randn_like(region.centre))

    def square_proposal(self, region: Region, points: Tensor, side: int) -> Tensor:
        """Push a small square far in each channel, at the cost of all other changes."""
        window = random_square(points, min(1 + side // 4, *points.shape[2:]))
        proposal = points.clone()
        proposal[window] += random_signs(points, *points.shape[:2], 1, 1)
        return region.project(proposal)
