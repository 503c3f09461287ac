"""A threat model, and the region that it allows around a batch of images in [0, 1]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

from torch import Tensor

from unshaken.errors import InputError, choose
from unshaken.parsing import MAX_SIDE, format_eps, parse_eps
from unshaken.threats.norm import NORMS, Norm, per_image


@dataclass(frozen=True)
class Threat:
    """A norm and a budget. Every `size` argument is a multiple of eps, so 0.25 means eps / 4."""

    eps: float
    """The budget. It is a tensor in a step that a GPU graph replays, and for `with_budgets`."""
    norm: str = "linf"
    """One of "linf", "l2" and "l1"."""

    @classmethod
    def parse(cls, eps: object, norm: str = "linf") -> Self:
        threat = cls(parse_eps(eps), choose("norm", str(norm).lower(), NORMS).name)
        threat.check((3, MAX_SIDE, MAX_SIDE))
        return threat

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read a threat such as linf:8/255."""
        norm, colon, eps = text.partition(":")
        if not colon:
            raise InputError(f"Write a threat as NORM:EPS, such as linf:8/255, not {text!r}.")
        return cls.parse(eps, norm.strip())

    @property
    def geometry(self) -> Norm:
        return NORMS[self.norm]

    def check(self, shape: Sequence[int]) -> None:
        """Refuse a budget that could turn any image of this shape into any other."""
        if self.per_pixel(math.prod(shape)) >= 1:
            raise InputError(
                f"eps {self.eps:g} can replace the whole image, because pixels run from 0 to 1. "
                f'For {self.eps:g} grey levels, write "{self.eps:g}/255".'
            )

    def __str__(self) -> str:
        return f"{self.norm.capitalize()} {format_eps(self.eps)}"

    def per_pixel(self, pixels: int) -> float:
        """Return how far each pixel may move if all move equally far."""
        return self.eps / self.geometry.diameter(pixels)

    def length(self, change: Tensor) -> Tensor:
        return self.geometry.length(change)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.geometry.direction(gradient)

    def moved(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Take one step up the gradient, without projecting."""
        return points + self.direction(gradient).mul_(size * self.eps)

    def uniform(self, like: Tensor, size: float = 1.0) -> Tensor:
        """Draw noise uniformly from the ball."""
        return self.geometry.uniform(like, size * self.eps)

    def corner(self, like: Tensor, size: float = 1.0) -> Tensor:
        """Draw noise on the ball's surface, at one of its corners."""
        return self.geometry.corner(like, size * self.eps)

    def with_budgets(self, budgets: Tensor) -> Self:
        """Return this norm with its own budget for each image of a batch."""
        return replace(self, eps=cast(float, per_image(budgets)))

    def around(self, images: Tensor) -> "Region":
        return Region(self, images)


class Region:
    """The images that the attacker may show in place of a given batch."""

    def __init__(self, threat: Threat, images: Tensor) -> None:
        self.threat, self.centre = threat, images
        self.project = threat.geometry.projection(images, threat.eps)

    def stretch(self, points: Tensor) -> Tensor:
        return self.threat.geometry.stretch(self, points)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Take a step of `size` times eps up the gradient, and project."""
        return self.project(self.moved(points, gradient, size))

    def moved(self, points: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        return self.threat.geometry.moved(self, points, gradient, size)

    def vertex(self, gradient: Tensor) -> Tensor:
        return self.threat.geometry.vertex(self, gradient)

    def uniform(self, size: float = 1.0) -> Tensor:
        return self.project(self.centre + self.threat.uniform(self.centre, size))

    def corner(self, size: float = 1.0) -> Tensor:
        return self.project(self.centre + self.threat.corner(self.centre, size))
