"""The base class of the named attacks."""

from collections.abc import Callable, Iterator
from typing import ClassVar

import torch
from torch import Tensor

from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.gradient import Model
from unshaken.settings import Count, Settings
from unshaken.threats import Region, Threat

AttackFunction = Callable[[Model, Tensor, Tensor, Threat], Tensor]
"""Any attack, also a user's: it maps (model, images, labels, threat) to one candidate per image."""

Attempt = Callable[[Model, Region, Tensor], Tensor]


class Attack(Settings):
    """An attack with restarts. A subclass declares its options as fields, and implements `once`."""

    restarts: Count = 1
    """The number of times to run the attack, each on the images that are not yet broken."""
    needs_gradient: ClassVar[bool] = True

    def passes(self) -> float:
        """Estimate the forward and backward passes spent on an image that is never broken."""
        return 2 * (getattr(self, "steps", None) or 60) * self.restarts

    def __call__(self, model: Model, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """Return each image's first attempt that fools the model, or else its closest one."""
        first, *others = (attempt for _ in range(self.restarts) for attempt in self.attempts())
        points = first(model, threat.around(images), labels)
        if not others:
            return points
        best_point = BestPoint(model, images, labels)
        best_point.query(points)
        for attempt in others:
            if (rows := ~best_point.broken).any():
                points = images.clone()
                points[rows] = attempt(model, threat.around(images[rows]), labels[rows])
                best_point.query(points)
        return best_point.points

    def attempts(self) -> Iterator[Attempt]:
        yield self.once

    def once(self, model: Model, region: Region, labels: Tensor) -> Tensor:
        raise NotImplementedError


@torch.no_grad()
def constant(model: Model, points: Tensor) -> Tensor:
    """Return logits without a gradient, for an objective to compare against."""
    return model(points)
