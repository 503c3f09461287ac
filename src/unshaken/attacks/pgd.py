"""Projected gradient ascent, for the named attacks and for training alike."""

from collections.abc import Sequence

from torch import Tensor

from unshaken.attacks.blur import blurred
from unshaken.attacks.gradient import Model, Objective, ascend, backprop
from unshaken.threats import Region


def pgd(
    model: Model,
    objective: Objective,
    region: Region,
    start: Tensor,
    sizes: Sequence[float],
    widths: Sequence[float] = (),
) -> Tensor:
    """Take one step of each size, as a multiple of eps, along the norm's steepest direction.

    `widths` blur the gradient of each step.
    """

    def rule(points: Tensor, _: Tensor, gradient: Tensor, step: int) -> Tensor:
        return region.step(points, gradient, sizes[step])

    slope = backprop([blurred(model, width) for width in widths or [0.0] * len(sizes)], objective)
    return ascend(slope, rule, start, len(sizes))


def equal_steps(steps: int, size: float | None = None) -> list[float]:
    """Return equal step sizes. By default, together they more than cross the ball."""
    return [2.5 / min(steps, 10) if size is None else size] * steps
