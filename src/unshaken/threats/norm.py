"""The interface that every norm implements, and helpers that the norms share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from unshaken.threats.threat import Region

PIXELS = (1, 2, 3)  # the dimensions of one image in a batch
NORMS: dict[str, "Norm"] = {}


class Norm(ABC):
    """A p-norm. Defining a subclass registers it under its `name`."""

    name: ClassVar[str]
    order: ClassVar[float]
    favours_few_pixels: ClassVar[bool] = False
    """Whether its best changes are sparse. Steps from the clean image then miss most of them."""

    def __init_subclass__(cls) -> None:
        if missing := [
            name for name in Norm.__abstractmethods__ if getattr(cls, name) is getattr(Norm, name)
        ]:
            raise TypeError(f"{cls.__name__} leaves these abstract: {', '.join(sorted(missing))}")
        NORMS[cls.name] = cls()

    def length(self, change: Tensor) -> Tensor:
        return torch.linalg.vector_norm(change, self.order, dim=PIXELS)

    @property
    def dual_order(self) -> float:
        """That of the norm which tells how far a linear function can move within the ball."""
        return math.inf if self.order == 1 else 1 / (1 - 1 / self.order)

    def diameter(self, pixels: int) -> float:
        """Return the length of a change of 1 in every pixel."""
        return pixels ** (1 / self.order)

    def exceeds(self, change: Tensor, eps: float) -> Tensor:
        """Return a mask of the pixels that must shrink for the change to be within the budget."""
        return per_image(self.length(change) > eps)

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Return the change of length 1 along which the objective rises fastest."""

    def vertex(self, region: "Region", gradient: Tensor) -> Tensor:
        """Return the point of the ball that the gradient favours, which may still need clipping."""
        return region.threat.moved(region.centre, gradient, 1.0)

    def moved(self, region: "Region", points: Tensor, gradient: Tensor, size: Any) -> Tensor:
        """Take a step of `size` times eps up the gradient, without projecting."""
        return region.threat.moved(points, gradient, size)

    def corner(self, like: Tensor, radius: float) -> Tensor:
        """Draw noise on the ball's surface, with the same size and a random sign in each pixel."""
        reach = radius / self.diameter(like[0].numel())
        return torch.empty_like(like).bernoulli_(0.5).mul_(2 * reach).sub_(reach)

    @abstractmethod
    def uniform(self, like: Tensor, radius: float) -> Tensor:
        """Draw noise uniformly from the ball."""

    @abstractmethod
    def projection(self, images: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
        """Return a function that projects points into the ball around `images`, and [0, 1]."""

    def stretch(self, region: "Region", points: Tensor) -> Tensor:
        """Project the points. A norm may give other pixels the budget that [0, 1] clips off."""
        return region.project(points)

    @abstractmethod
    def square_start(self, region: "Region") -> Tensor:
        """Return the Square attack's starting points."""

    @abstractmethod
    def square_proposal(self, region: "Region", points: Tensor, side: int) -> Tensor:
        """Return the Square attack's next points, changed within squares of this side."""


def per_image(values: Tensor) -> Tensor:
    """Reshape one value per image so that it broadcasts over the pixels."""
    return values.view(-1, 1, 1, 1)


def unit_length(vectors: Tensor) -> Tensor:
    """Scale each image to Euclidean length 1. Zero stays zero."""
    tiny = torch.finfo(vectors.dtype).tiny
    # Squares of a very small or large gradient would underflow or overflow.
    vectors = vectors / vectors.abs().amax(PIXELS, keepdim=True).clamp_min(tiny)
    return vectors / torch.linalg.vector_norm(vectors, dim=PIXELS, keepdim=True).clamp_min(tiny)


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_(0.5).mul_(2).sub_(1)


def random_square(images: Tensor, side: int) -> tuple[slice, ...]:
    """Index one random square for the whole batch, so that a proposal needs only slicing."""
    top, left = (int(torch.randint(length - side + 1, ())) for length in images.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)
