"""The affine layers of a traced network, and what bounds need to know of every layer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

aten = torch.ops.aten


class Interval(NamedTuple):
    """Each value lies within `radius` of `centre`."""

    centre: Tensor
    radius: Tensor

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> Self:
        return cls((upper + lower) / 2, (upper - lower) / 2)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.radius

    @property
    def upper(self) -> Tensor:
        return self.centre + self.radius

    @property
    def size(self) -> Tensor:
        return self.centre.abs() + self.radius


@dataclass(eq=False)
class Layer:
    """One operation on a batch. A network's first layer stands for its images."""

    inputs: list["Layer"] = field(default_factory=list, kw_only=True)
    shape: tuple[int, ...] = field(default=(), kw_only=True)
    """That of the output for one image."""

    @property
    def roundings(self) -> int:
        """How many rounding errors can add up in one output."""
        return 0


@dataclass(eq=False)
class Affine(Layer):
    """A linear map of its inputs, plus a bias."""

    bias: Tensor | None = field(default=None, kw_only=True)

    def linear(self, *values: Tensor) -> Tensor:
        raise NotImplementedError

    def absolute(self, *values: Tensor) -> Tensor:
        """The same map with the absolute value of each coefficient."""
        return self.linear(*values)

    def lengths(self, scales: Tensor) -> Tensor | None:
        """The Euclidean length of each output's coefficients, if the inputs have these scales."""
        return None

    @property
    def keeps_pixels_apart(self) -> bool:
        """Each output follows one input, and no input is used twice."""
        return False

    @property
    def bias_size(self) -> Tensor | float:
        return 0.0 if self.bias is None else self.bias.abs()

    def transposed(self, outputs: Tensor) -> Sequence[Tensor]:
        zeros = [outputs.new_zeros(len(outputs), *each.shape) for each in self.inputs]
        return torch.func.vjp(self.linear, *zeros)[1](outputs)


@dataclass(eq=False)
class Dense(Affine):
    weight: Tensor
    """Inputs by outputs."""

    @property
    def roundings(self) -> int:
        return len(self.weight) + 2

    def linear(self, *values: Tensor) -> Tensor:
        return self._apply(values[0], self.weight)

    def absolute(self, *values: Tensor) -> Tensor:
        return self._apply(values[0], self.weight.abs())

    def lengths(self, scales: Tensor) -> Tensor:
        return self._apply(scales.square(), self.weight.square()).clamp_min(1e-30).sqrt()

    def transposed(self, outputs: Tensor) -> Sequence[Tensor]:
        return [outputs @ self.weight.T]

    def _apply(self, values: Tensor, weight: Tensor) -> Tensor:
        return values @ weight


@dataclass(eq=False)
class Convolution(Dense):
    geometry: tuple[Any, ...]
    """The stride, padding and dilation, whether it is transposed, more padding, and the groups."""

    @property
    def roundings(self) -> int:
        return self.weight[0].numel() * (len(self.weight) if self.geometry[3] else 1) + 2

    def transposed(self, outputs: Tensor) -> Sequence[Tensor]:
        like = outputs.new_empty(1).expand(len(outputs), *self.inputs[0].shape)
        wanted = [True, False, False]
        return aten.convolution_backward(outputs, like, self.weight, None, *self.geometry, wanted)[
            :1
        ]

    def _apply(self, values: Tensor, weight: Tensor) -> Tensor:
        return aten.convolution(values, weight, None, *self.geometry)


@dataclass(eq=False)
class Scale(Affine):
    """Multiplies each value by a constant, as BatchNorm and standardisation do."""

    factor: Tensor
    cancelled: Tensor | float = 0.0
    """The size of any terms that the bias is the difference of."""

    @property
    def roundings(self) -> int:
        return 8

    @property
    def keeps_pixels_apart(self) -> bool:
        return self.shape == self.inputs[0].shape

    @property
    def bias_size(self) -> Tensor | float:
        return super().bias_size + 2 * self.cancelled

    def linear(self, *values: Tensor) -> Tensor:
        return (values[0] * self.factor).expand(-1, *self.shape)

    def absolute(self, *values: Tensor) -> Tensor:
        return (values[0] * self.factor.abs()).expand(-1, *self.shape)


@dataclass(eq=False)
class Sum(Affine):
    """The first input, plus a multiple of the second."""

    factor: float

    @property
    def roundings(self) -> int:
        return 2

    def linear(self, *values: Tensor) -> Tensor:
        return values[0].add(values[1], alpha=self.factor)

    def absolute(self, *values: Tensor) -> Tensor:
        return values[0].add(values[1], alpha=abs(self.factor))


@dataclass(eq=False)
class Rearrangement(Affine):
    """Moves, repeats, pads or averages values, so none of its coefficients is negative."""

    function: Callable[..., Tensor]
    averages: bool = False
    repeats: bool = False

    @property
    def roundings(self) -> int:
        return math.prod(self.inputs[0].shape) + 2 if self.averages else 0

    @property
    def keeps_pixels_apart(self) -> bool:
        return not (self.averages or self.repeats)

    def linear(self, *values: Tensor) -> Tensor:
        return self.function(*values)


@dataclass(eq=False)
class Centring(Affine):
    """Subtracts the mean over the last dimensions."""

    dimensions: tuple[int, ...]

    @property
    def roundings(self) -> int:
        return math.prod(self.shape) + 2

    def linear(self, *values: Tensor) -> Tensor:
        return values[0] - values[0].mean(self.dimensions, keepdim=True)

    def absolute(self, *values: Tensor) -> Tensor:
        return values[0] + values[0].mean(self.dimensions, keepdim=True)
