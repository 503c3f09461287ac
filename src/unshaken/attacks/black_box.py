"""Attacks that never take the model's gradient."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from unshaken import losses
from unshaken.attacks import rules, square
from unshaken.attacks.base import Attack, constant
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.gradient import Model, ascend
from unshaken.attacks.white_box import Fgsm, Pgd
from unshaken.parsing import Budget
from unshaken.settings import Count, Positive
from unshaken.threats import Region, per_image
from unshaken.threats.norm import random_signs


class Square(Attack):
    """Random search over square patches (Andriushchenko et al., 2020). One query a step."""

    steps: Count = 5000
    """The number of squares to try on each image."""
    needs_gradient: ClassVar[bool] = False

    def passes(self) -> float:
        return self.steps * self.restarts

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        best_point = BestPoint(model, region.centre, labels)
        best_point.query(region.threat.geometry.square_start(region))
        square.search(best_point, region, square.shrinking_sides(region, self.steps))
        return best_point.points


class Spsa(Attack):
    """Adam on a gradient estimated from pairs of random probes (Uesato et al., 2018)."""

    steps: Count = 100
    """The number of Adam steps."""
    directions: Count = 100
    """The number of pairs of probes behind each estimate of the gradient."""
    probe: Positive = 0.01
    """How far a probe moves each pixel, on a scale from 0 to 1."""
    lr: Budget = 0.01
    """Adam's learning rate, in pixel values from 0 to 1."""
    needs_gradient: ClassVar[bool] = False

    def passes(self) -> float:
        return 2 * self.directions * self.steps * self.restarts

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        best_point = BestPoint(model, region.centre, labels)

        def slope(points: Tensor, _: int) -> tuple[Tensor, Tensor]:
            values = -losses.margin(best_point.query(points), labels)
            gradient = torch.zeros_like(points)
            if (rows := ~best_point.broken).any():
                gradient[rows] = self.estimate(model, points[rows], labels[rows])
            return values, gradient

        best_point.query(ascend(slope, rules.adam(region, self.lr), region.centre, self.steps))
        return best_point.points

    def estimate(self, model: Model, points: Tensor, labels: Tensor) -> Tensor:
        """Estimate the gradient of the negative margin by finite differences."""
        total = torch.zeros_like(points)
        for _ in range(self.directions):
            signs = random_signs(points, *points.shape)
            behind, ahead = (
                losses.margin(constant(model, points + side * self.probe * signs), labels)
                for side in (-1, 1)
            )
            total.addcmul_(signs, per_image(behind - ahead))
        return total / (2 * self.probe * self.directions)


class Transfer(Attack):
    """Examples made by attacking another model."""

    source: Any = Field(exclude=True)
    """A module, or a model's name such as a run folder."""
    via: Literal["pgd", "fgsm"] = "pgd"
    """The attack to run on the source model."""
    steps: Count = 7
    """The number of steps, if `via` is `pgd`."""
    needs_gradient: ClassVar[bool] = False

    def passes(self) -> float:
        return 2 * (self.steps if self.via == "pgd" else 1) * self.restarts

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        attack = Pgd(steps=self.steps) if self.via == "pgd" else Fgsm()
        return attack.once(self.source, region, labels)
