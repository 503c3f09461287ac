"""The layers that are not affine: bounds on their outputs, and lines that enclose them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unshaken.certification.layers import Interval, Layer, aten

GRID = 8  # pieces of an interval, at whose ends an activation is compared with a line


class Lines(NamedTuple):
    """Each output lies between these two affine functions of its own input."""

    lower_slope: Tensor
    lower_offset: Tensor
    upper_slope: Tensor
    upper_offset: Tensor


@dataclass(eq=False)
class Nonlinear(Layer):
    @property
    def roundings(self) -> int:
        return 16

    def interval(self, given: Interval) -> Interval:
        raise NotImplementedError

    def lines(self, given: Interval) -> Lines:
        raise NotImplementedError

    def is_loose(self, given: Interval) -> Tensor:
        """Mark the inputs whose tighter bounds would bring the lines closer together."""
        return given.radius > 0

    def to_inputs(self, coefficients: Tensor, given: Interval) -> Tensor:
        """Move coefficients from each output to the input that its lines follow."""
        return coefficients


@dataclass(eq=False)
class Activation(Nonlinear):
    """An elementwise function that rises, perhaps after falling to a single minimum."""

    function: Callable[[Tensor], Tensor]
    kinks: tuple[float, ...] = ()
    curvature: float = 0.0
    """No second derivative between the kinks is larger than this."""
    minimum: tuple[float, float] | None = None
    """Where the minimum lies, to within 0.001, and a value that is not above it."""

    def interval(self, given: Interval) -> Interval:
        low, high = self.function(given.lower), self.function(given.upper)
        if self.minimum is None:
            return Interval.between(low, high)
        place, value = self.minimum
        inside = (given.centre - place).abs() <= given.radius + 1e-3
        return Interval.between(low.minimum(high).masked_fill(inside, value), low.maximum(high))

    def lines(self, given: Interval) -> Lines:
        """Shift the chord until it clears a grid, and the furthest a curve can bend in between."""
        lower, upper = given.lower, given.upper
        slope = (self.function(upper) - self.function(lower)) / (upper - lower).clamp_min(1e-12)
        points = [lower.lerp(upper, step / GRID) for step in range(GRID + 1)]
        points += [torch.full_like(lower, kink).clamp(lower, upper) for kink in self.kinks]
        gaps = torch.stack([self.function(x) - slope * x for x in points])
        bend = self.curvature * ((upper - lower) / GRID).square() / 8
        return Lines(slope, gaps.amin(0) - bend, slope, gaps.amax(0) + bend)

    def is_loose(self, given: Interval) -> Tensor:
        if self.curvature:
            return super().is_loose(given)
        return torch.stack([(given.centre - k).abs() < given.radius for k in self.kinks]).any(0)


@dataclass(eq=False)
class Relu(Activation):
    """Any slope from 0 to 1 gives a lower line, so a search may choose it."""

    function: Callable[[Tensor], Tensor] = torch.relu
    kinks: tuple[float, ...] = (0.0,)

    @property
    def roundings(self) -> int:
        return 0

    def lines(self, given: Interval) -> Lines:
        below, above = given.lower.clamp_max(0), given.upper.clamp_min(0)
        slope = (above / (above - below)).nan_to_num(0.0)
        return Lines(slope, torch.zeros_like(slope), slope, -slope * below)


@dataclass(eq=False)
class MaxPool(Nonlinear):
    """The maximum is at least the input with the highest lower bound, and at most a constant."""

    geometry: tuple[Any, ...]

    @property
    def roundings(self) -> int:
        return 0

    def interval(self, given: Interval) -> Interval:
        return Interval.between(self._pooled(given.lower)[0], self._pooled(given.upper)[0])

    def lines(self, given: Interval) -> Lines:
        highest = self._pooled(given.upper)[0]
        zeros = torch.zeros_like(highest)
        return Lines(zeros + 1, zeros, zeros, highest)

    def to_inputs(self, coefficients: Tensor, given: Interval) -> Tensor:
        chosen, flat = self._pooled(given.lower)[1].flatten(2)[:, None], coefficients.flatten(3)
        moved = flat.new_zeros(*flat.shape[:3], given.centre[0, 0].numel())
        moved = moved.scatter_add(3, chosen.expand_as(flat), flat)
        return moved.unflatten(3, given.centre.shape[2:])

    def _pooled(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return aten.max_pool2d_with_indices(values, *self.geometry)


@dataclass(eq=False)
class Normalisation(Nonlinear):
    """Divides by the root mean square over the last dimensions, as LayerNorm does."""

    dimensions: tuple[int, ...]
    epsilon: float

    @property
    def roundings(self) -> int:
        return math.prod(self.shape) + 16

    def interval(self, given: Interval) -> Interval:
        factor = self._factor(given)
        lower, upper = given.lower, given.upper
        return Interval.between(
            lower * factor.centre - lower.abs() * factor.radius,
            upper * factor.centre + upper.abs() * factor.radius,
        )

    def lines(self, given: Interval) -> Lines:
        factor = self._factor(given)
        slope, gap = factor.centre.expand_as(given.centre), factor.radius * given.size
        return Lines(slope, -gap, slope, gap)

    def _factor(self, given: Interval) -> Interval:
        sizes = given.size, (given.centre.abs() - given.radius).relu()
        squares = (size.square().mean(self.dimensions, keepdim=True) for size in sizes)
        return Interval.between(*((each + self.epsilon).rsqrt() for each in squares))
