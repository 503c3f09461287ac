"""The one loop of every gradient attack: a slope to read, and a rule for stepping along it."""

from collections.abc import Callable

import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]
"""Images in, logits out. To watch or skip what an attack tries, wrap this."""

Objective = Callable[[Tensor, int], Tensor]
"""From logits and the step number, what to climb: one value per image, or one for the batch."""

Slope = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From points and the step number, the objective's values and its gradient."""

Rule = Callable[[Tensor, Tensor, Tensor, int], Tensor]
"""From points, values, gradient and the step number, the next points."""


def ascend(slope: Slope, rule: Rule, points: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        values, gradient = slope(points, step)
        points = rule(points, values, gradient, step)
    return points


def backprop(model: Model, objective: Objective) -> Slope:
    """The exact slope. Only the input's gradient is computed, never the weights'."""

    def slope(points: Tensor, step: int) -> tuple[Tensor, Tensor]:
        points = points.detach().requires_grad_()
        with torch.enable_grad():
            values = objective(model(points), step)
            (gradient,) = torch.autograd.grad(values.sum(), points)
        return values.detach(), gradient

    return slope
