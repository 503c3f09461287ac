"""Values that change over a run. Positions are shares of the run, from 0 to 1."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self, SupportsFloat

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SerializeAsAny,
    Tag,
    model_validator,
)

from unshaken.errors import InputError
from unshaken.methods.clock import Clock
from unshaken.methods.custom import UserPart
from unshaken.methods.hooks import Part
from unshaken.methods.kinds import one_of
from unshaken.runtime.fused import Scalar
from unshaken.settings import NonNegative, Proportion, Settings


def _in_order(points: tuple[tuple[float, float], ...]) -> tuple[tuple[float, float], ...]:
    positions = [position for position, _ in points]
    if positions[:1] != [0] or any(a >= b for a, b in pairwise(positions)):
        raise InputError("positions must start at 0 and rise, as in {0: 1.0, 0.5: 0.1}.")
    return points


Points = Annotated[
    tuple[tuple[Proportion, NonNegative], ...],
    BeforeValidator(
        lambda points: tuple(points.items()) if isinstance(points, Mapping) else points
    ),
    AfterValidator(_in_order),
]


class Curve(Part):
    """A learning rate as a share of `lr`, or the weight of a loss term."""

    cycles: ClassVar[bool] = False

    def at(self, clock: Clock) -> float:
        raise NotImplementedError

    def momentum(self, usual: float, clock: Clock) -> Scalar | None:
        """The optimiser's momentum, if this schedule moves it."""
        return None

    def fall(self, clock: Clock) -> float | None:
        """How much of a cycle's fall is done, or None while there is no such fall."""
        return None


class _Piecewise(Curve):
    points: Points
    """Values by their position, as in {0: 1, 0.5: 0.1}."""
    moves: Literal["per-epoch", "per-step"]

    def position(self, clock: Clock) -> float:
        return clock.epoch_start if self.moves == "per-epoch" else clock.progress


class Stairs(_Piecewise):
    """Takes each point's value from its position on."""

    kind: Literal["stairs"] = "stairs"
    moves: Literal["per-epoch", "per-step"] = "per-step"

    def at(self, clock: Clock) -> float:
        position = self.position(clock)
        return next(value for start, value in reversed(self.points) if position >= start)


class Ramp(_Piecewise):
    """Joins the points with straight lines, and stays level after the last."""

    kind: Literal["ramp"] = "ramp"
    moves: Literal["per-epoch", "per-step"] = "per-epoch"

    def at(self, clock: Clock) -> float:
        positions, values = zip(*self.points, strict=True)
        return float(np.interp(self.position(clock), positions, values))


class Cosine(Curve):
    """Rises in a line from 0 to 1 at `peak`, then falls along half a cosine."""

    kind: Literal["cosine"] = "cosine"
    peak: Annotated[Proportion, Field(lt=1)] = 0.0
    """The share of the run at which the value is highest."""
    floor: Proportion = 0.0
    """The value at the end."""

    def at(self, clock: Clock) -> float:
        if clock.progress < self.peak:
            return clock.progress / self.peak
        fallen = (clock.progress - self.peak) / (1 - self.peak)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * fallen)) / 2


class Cyclic(Curve):
    """Rises from 0 to 1 at `peak`, then falls to 0 at `end`, while momentum moves the other way.

    From `freeze` on, the cycle stands still, and the value is divided by ten at each of `drops`.
    """

    kind: Literal["cyclic"] = "cyclic"
    peak: Proportion
    """The share of the run at which the value is highest."""
    end: Proportion = 1.0
    """The share of the run at which it is back at 0."""
    freeze: Proportion = 1.0
    """The share of the run at which the cycle stops."""
    drops: tuple[Proportion, ...] = ()
    """The shares of the run at which it is divided by ten."""
    momentum_dip: Proportion = 0.1
    """How far momentum falls at the peak."""
    cycles: ClassVar[bool] = True

    @model_validator(mode="after")
    def _peak_comes_first(self) -> Self:
        if not 0 < self.peak < min(self.end, self.freeze):
            raise InputError("peak must lie after 0, and before end and freeze.")
        return self

    def height(self, clock: Clock) -> float:
        position = min(clock.progress, self.freeze)
        return max(0.0, min(position / self.peak, (self.end - position) / (self.end - self.peak)))

    def at(self, clock: Clock) -> float:
        return self.height(clock) * 0.1 ** sum(clock.progress >= drop for drop in self.drops)

    def momentum(self, usual: float, clock: Clock) -> Scalar:
        # Never 0, where SGD would drop its buffers.
        return clock.value(lambda: max(usual - self.momentum_dip * self.height(clock), 1e-6))

    def fall(self, clock: Clock) -> float | None:
        done = (clock.progress - self.peak) / (min(self.end, self.freeze) - self.peak)
        return done if 0 <= done < 1 else None


class CustomSchedule(UserPart, Curve):
    """Your own schedule: a function from a `Clock` to a number."""

    def at(self, clock: Clock) -> float:
        value = self.call(clock)
        if not isinstance(value, SupportsFloat) or not float(value) >= 0:
            raise InputError(f"The schedule {self.name!r} returned {value!r}, not a number from 0.")
        return float(value)


def _number_or_curve(weight: Any) -> str:
    return "[curve]" if isinstance(weight, Mapping | Settings) or callable(weight) else "[number]"


Schedule = Annotated[SerializeAsAny[Curve], one_of(Curve)]
Weight = Annotated[
    Annotated[NonNegative, Tag("[number]")] | Annotated[Schedule, Tag("[curve]")],
    Discriminator(_number_or_curve),
]


def weight_at(weight: Weight, clock: Clock) -> Scalar:
    return clock.value(lambda: weight.at(clock)) if isinstance(weight, Settings) else weight


def is_on(weight: Weight, clock: Clock) -> bool:
    return (
        clock.branch(lambda: weight.at(clock) > 0) if isinstance(weight, Settings) else weight > 0
    )


def has_begun(start: float, clock: Clock) -> bool:
    """Whether the run reaches this share within the present epoch."""
    return clock.branch(lambda: clock.epoch_end >= start)
