"""Random search that changes one square of each image at a time, and keeps what helps."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from unshaken.attacks.best_point import BestPoint
from unshaken.threat import Region

FIRST_AREA = 0.8  # of the image
HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # the paper's, as shares of a search


def signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_(0.5).mul_(2).sub_(1)


def shrinking_sides(region: Region, queries: int) -> list[int]:
    height, width = region.centre.shape[2:]
    areas = (FIRST_AREA / 2 ** bisect_left(HALVINGS, query / queries) for query in range(queries))
    return [round(math.sqrt(area * height * width)) for area in areas]


def start(region: Region) -> Tensor:
    """Vertical stripes under Linf. Under L2, a grid of five by five bumps."""
    images, threat = region.centre, region.threat
    count, channels, height, width = images.shape
    if threat.norm == "linf":
        return region.project(images + threat.eps * signs(images, count, channels, 1, width))
    side = max(1, min(height, width) // 5)
    grid = signs(images, count, channels, math.ceil(height / side), math.ceil(width / side))
    change = torch.kron(grid, _bump(side).to(images))[:, :, :height, :width]
    return region.stretch(images + change)


def search(best_point: BestPoint, region: Region, sides: Iterable[int]) -> None:
    """One query for each of `sides`, going on from the scout's closest points."""
    propose = _repaint if region.threat.norm == "linf" else _move_mass
    for side in sides:
        if best_point.broken.all():
            return
        best_point.query(propose(best_point.points, region, side))


def _window(images: Tensor, side: int) -> tuple[slice, ...]:
    """One random square for the whole batch, which keeps a proposal to a few slices."""
    top, left = (int(torch.randint(length - side + 1, ())) for length in images.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _repaint(points: Tensor, region: Region, side: int) -> Tensor:
    """Push a square to one side of the budget in each channel."""
    window = _window(points, max(1, min(side, *points.shape[2:])))
    clean, push = region.centre[window], region.threat.eps * signs(points, *points.shape[:2], 1, 1)
    patch = (clean + push).clamp_(0, 1)
    # A square that already looks like this would waste the query, so send it the other way.
    same = (patch - points[window]).abs().amax((1, 2, 3), keepdim=True) < 1e-6
    proposal = points.clone()
    proposal[window] = (clean - push).clamp_(0, 1).where(same, patch)
    return proposal


def _move_mass(points: Tensor, region: Region, side: int) -> Tensor:
    """Empty one square, and spend what it held, with any unused budget, on a bump in another."""
    side = min(max(3, side | 1), *points.shape[2:])
    receiver, donor = _window(points, side), _window(points, side)
    change, channels = points - region.centre, points.shape[1]

    def mass(part: Tensor) -> Tensor:
        return part.square().sum((2, 3), keepdim=True)

    def unit(part: Tensor) -> Tensor:
        return part / mass(part).sqrt().clamp_min(1e-12)

    bump = _bump(side).to(points)
    bump = (bump.T if torch.rand(()) < 0.5 else bump) * signs(points, len(points), channels, 1, 1)
    shape, held = unit(unit(change[receiver]) + bump), mass(change)
    unused = (region.threat.eps**2 - held.sum(1, keepdim=True)).clamp_min(0)
    change[donor] = change[receiver] = 0
    change[receiver] = shape * (held - mass(change) + unused / channels).clamp_min(0).sqrt()
    return region.stretch(region.centre + change)


@lru_cache(maxsize=256)
def _bump(side: int) -> Tensor:
    """A peak above a trough, each falling off in square rings. Its length is 1."""

    def peak(height: int) -> Tensor:
        down, across = ((torch.arange(n) - n // 2).abs() for n in (height, side))
        rings = (1 / torch.arange(1, side // 2 + 2) ** 2).flip(0).cumsum(0).flip(0)
        values = rings[torch.maximum(down[:, None], across)]
        return values / values.norm().clamp_min(1e-12)

    both = torch.cat([peak(side // 2), -peak(side - side // 2)])
    return both / both.norm()
