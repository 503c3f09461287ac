"""Step rules for gradient attacks. Sizes are multiples of eps, so 0.25 means eps / 4."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unshaken.attacks.gradient import Rule
from unshaken.threats import Region, per_image, unit_length

STEP_NOISE = 0.4


def cosine_sizes(first: float, steps: int) -> list[float]:
    return [first * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def heavy_ball(region: Region, sizes: Sequence[float], momentum: float) -> Rule:
    """Step with momentum on normalised gradients, using as much of the budget as possible."""
    velocity = torch.zeros_like(region.centre)

    def rule(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
        velocity.mul_(momentum).add_(unit_length(gradient))
        return region.stretch(region.moved(points, velocity, sizes[step]))

    return rule


def narrowing(
    region: Region, sizes: Sequence[float], momentum: float, budgets: Sequence[float]
) -> Rule:
    """Like `heavy_ball`, but the first steps are noisy, and end within these multiples of eps.

    Where a change must choose among pixels, this lets it try more of them than it can keep.
    """
    velocity, threat = torch.zeros_like(region.centre), region.threat

    def rule(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
        velocity.mul_(momentum).add_(unit_length(gradient))
        if step >= len(budgets):
            return region.step(points, velocity, sizes[step])
        noise = STEP_NOISE * (1 - step / len(budgets)) * torch.randn_like(velocity)
        wider = replace(threat, eps=threat.eps * budgets[step]).around(region.centre)
        return wider.project(region.moved(points, velocity * (1 + noise), sizes[step]))

    return rule


def frank_wolfe(region: Region, shares: Sequence[float]) -> Rule:
    """Move a share of the way to the point of the ball that the gradient favours."""

    def rule(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
        return region.project(points.lerp(region.vertex(gradient), shares[step]))

    return rule


def adam(region: Region, lr: float) -> Rule:
    """Take an Adam step on the pixels, and project. `lr` is in pixel units."""
    position = region.centre.clone()
    optimiser = torch.optim.Adam([position], lr=lr, maximize=True)

    def rule(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
        position.copy_(points).grad = gradient
        optimiser.step()
        return region.project(position)

    return rule


class ApgdRule:
    """APGD's step rule (Croce and Hein, 2020, algorithm 1).

    Each image starts with steps of 2 eps. At checkpoints that come ever closer together, an image
    that has stopped improving halves its step and returns to its best point.
    """

    def __init__(self, region: Region, steps: int) -> None:
        self.region = region
        self.checkpoints = _checkpoints(steps)
        count = len(region.centre)
        self.size = region.centre.new_full((count,), 2.0)
        self.best = self.best_at_check = region.centre.new_full((count,), -math.inf)
        self.last_values = region.centre.new_full((count,), math.inf)
        self.rises = torch.zeros_like(self.size)
        self.just_halved = torch.ones_like(self.size, dtype=torch.bool)
        self.best_points = self.best_gradient = self.previous = region.centre

    def __call__(self, points: Tensor, values: Tensor, gradient: Tensor, step: int) -> Tensor:
        better = per_image(values > self.best)
        self.best = torch.maximum(values, self.best)
        self.best_points = points.where(better, self.best_points)
        self.best_gradient = gradient.where(better, self.best_gradient)
        self.rises += values > self.last_values
        self.last_values = values
        if step in self.checkpoints:
            stuck = per_image(self._halve_stuck(self.checkpoints[step]))
            points = self.best_points.where(stuck, points)
            gradient = self.best_gradient.where(stuck, gradient)

        ahead = self.region.stretch(self.region.moved(points, gradient, per_image(self.size)))
        if step > 0:
            ahead = self.region.stretch(ahead.lerp(2 * points - self.previous, 0.25))
        self.previous = points
        return ahead

    def _halve_stuck(self, window: int) -> Tensor:
        no_improvement = ~self.just_halved & (self.best <= self.best_at_check)
        self.just_halved = (self.rises <= 0.75 * window) | no_improvement
        self.size = torch.where(self.just_halved, self.size / 2, self.size)
        self.best_at_check = self.best
        self.rises.zero_()
        return self.just_halved


def _checkpoints(steps: int) -> dict[int, int]:
    """Map each checkpoint's step to the number of steps since the one before."""
    windows: dict[int, int] = {}
    step, percent = 0, 22
    while step < steps:
        window = max(1, steps * percent // 100)
        step += window
        windows[step] = window
        percent = max(percent - 3, 6)
    return windows
