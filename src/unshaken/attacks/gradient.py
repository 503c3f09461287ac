"""The loop that every gradient attack shares: compute a gradient, then apply a step rule."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]
"""Maps images to logits. Wrap it to observe or skip the points that an attack tries."""

Objective = Callable[[Tensor, int], Tensor]
"""Maps logits and the step number to the value to maximise, per image or for the batch."""

Slope = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""Maps points and the step number to the objective's values and its gradient."""

Rule = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""Maps points, values, gradient and the step number to the next points."""


def ascend(slope: Slope, rule: Rule, points: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        values, gradient = slope(points, step)
        points = rule(points, values, gradient, step)
    return points


def backprop(model: Model | Sequence[Model], objective: Objective) -> Slope:
    """Return the `Slope` of a model, or of one for each step. Weights get no gradient."""

    def slope(points: Tensor, step: int) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        with torch.enable_grad():
            values = objective((model if callable(model) else model[step])(points), step)
            (gradient,) = torch.autograd.grad(values.sum(), points)
        return values.detach(), gradient

    return slope
