"""What an attacker may do: a norm and a budget, on pixels in [0, 1]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Self

import torch
from torch import Tensor

from unshaken.errors import InputError, choose

Norm = Literal["linf", "l2"]
NORMS: dict[str, Norm] = {"linf": "linf", "l2": "l2"}
PIXELS = (1, 2, 3)  # the dimensions of one image in a batch


def parse_eps(eps: Any) -> float:
    """A budget given as a number, or as a fraction in a string such as "8/255"."""
    try:
        top, _, bottom = eps.partition("/") if isinstance(eps, str) else (eps, "", "")
        value = float(top) / float(bottom) if bottom else float(eps)
    except (TypeError, ValueError, ZeroDivisionError):
        value = math.nan
    if isinstance(eps, bool) or not 0 <= value < math.inf:
        raise InputError(f'eps must be a number from 0 up, such as 0.1 or "8/255", not {eps!r}.')
    return value


def format_eps(eps: float) -> str:
    """The budget as people write it: 0.1, or 8/255."""
    levels = Fraction(eps * 255).limit_denominator(2)
    if round(eps, 4) != eps and math.isclose(levels, eps * 255):
        return f"{float(levels):g}/255"
    return f"{eps:.6g}"


def per_image(values: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over its pixels."""
    return values.view(-1, 1, 1, 1)


def unit_length(vectors: Tensor) -> Tensor:
    """Each image scaled to Euclidean length 1. Zero stays zero."""
    tiny = torch.finfo(vectors.dtype).tiny
    # Squares of a very small or large gradient would underflow or overflow.
    vectors = vectors / vectors.abs().amax(PIXELS, keepdim=True).clamp_min(tiny)
    return vectors / torch.linalg.vector_norm(vectors, dim=PIXELS, keepdim=True).clamp_min(tiny)


@dataclass(frozen=True)
class Threat:
    eps: float
    """While a recorded training step warms up, a tensor on the device stands here."""
    norm: Norm = "linf"

    @classmethod
    def parse(cls, eps: object, norm: str = "linf") -> Self:
        threat = cls(parse_eps(eps), choose("norm", str(norm).lower(), NORMS))
        if threat.norm == "linf":
            threat.check((1,))
        return threat

    def check(self, shape: Sequence[int]) -> None:
        """Refuse a budget that could turn any image of this shape into any other."""
        if self.eps >= (1 if self.norm == "linf" else math.sqrt(math.prod(shape))):
            raise InputError(
                f"eps {self.eps:g} can replace the whole image, because pixels run from 0 to 1. "
                f'For {self.eps:g} grey levels, write "{self.eps:g}/255".'
            )

    def __str__(self) -> str:
        return f"{self.norm.capitalize()} {format_eps(self.eps)}"

    def length(self, change: Tensor) -> Tensor:
        order = math.inf if self.norm == "linf" else 2
        return torch.linalg.vector_norm(change, order, dim=PIXELS)

    def direction(self, gradient: Tensor) -> Tensor:
        """The change of length 1 that climbs fastest."""
        return gradient.sign() if self.norm == "linf" else unit_length(gradient)

    def moved(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """`size` budgets up the gradient."""
        return points + self.direction(gradient).mul_(size * self.eps)

    def uniform(self, like: Tensor, size: float = 1.0) -> Tensor:
        """Noise drawn evenly from the ball of radius `size` budgets."""
        radius = size * self.eps
        if self.norm == "linf":
            return torch.empty_like(like).uniform_(-1, 1).mul_(radius)
        depth = per_image(like.new_empty(len(like)).uniform_()) ** (1 / like[0].numel())
        return unit_length(torch.randn_like(like)) * (radius * depth)

    def corner(self, like: Tensor, size: float = 1.0) -> Tensor:
        """Noise of length `size` budgets, with a random sign in every pixel."""
        reach = size * self.eps / (1 if self.norm == "linf" else math.sqrt(like[0].numel()))
        return torch.empty_like(like).bernoulli_(0.5).mul_(2 * reach).sub_(reach)

    def around(self, images: Tensor) -> "Region":
        return Region(self, images)


class Region:
    """The images that the attacker may show in place of a given batch."""

    def __init__(self, threat: Threat, images: Tensor) -> None:
        self.threat = threat
        self.centre = images
        if threat.norm == "linf":  # budget and range make one box, so a projection is one clamp
            self._low = (images - threat.eps).clamp_min_(0)
            self._high = (images + threat.eps).clamp_max_(1)

    def project(self, points: Tensor) -> Tensor:
        """Shrink each change to the budget, then clip to [0, 1]."""
        if self.threat.norm == "linf":
            return points.clamp(self._low, self._high)
        change = points - self.centre
        length = self.threat.length(change).clamp_min(torch.finfo(change.dtype).tiny)
        shrink = per_image((self.threat.eps / length).clamp_max(1))
        return torch.addcmul(self.centre, change, shrink).clamp_(0, 1)

    def stretch(self, points: Tensor) -> Tensor:
        """Project, but under L2 spend the whole budget: what [0, 1] cuts off, other pixels get."""
        if self.threat.norm == "linf":
            return self.project(points)
        change = unit_length(points - self.centre)
        room = torch.where(change > 0, 1 - self.centre, self.centre).square_()
        wish, factor = change.square() * (room > 0), per_image(change.new_zeros(len(change)))
        for _ in range(30):  # Newton's method from below, so every iterate is within the budget
            asked = wish * factor
            spare = self.threat.eps**2 - torch.minimum(asked, room).sum(PIXELS, keepdim=True)
            free = (wish * (asked < room)).sum(PIXELS, keepdim=True)
            more = torch.where(free > 1e-30, spare / free, 0)
            factor = factor + more
            if (more <= 1e-4 * factor).all():
                break
        return torch.addcmul(self.centre, change, factor.sqrt()).clamp_(0, 1)

    def step(self, points: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Move `size` budgets up the gradient, and project."""
        return self.project(self.threat.moved(points, gradient, size))

    def uniform(self, size: float = 1.0) -> Tensor:
        return self.project(self.centre + self.threat.uniform(self.centre, size))

    def corner(self, size: float = 1.0) -> Tensor:
        return self.project(self.centre + self.threat.corner(self.centre, size))
