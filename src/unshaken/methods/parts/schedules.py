"""Values that change over a run. Positions are shares of the run, from 0 to 1."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from unshaken.errors import InputError
from unshaken.methods.clock import Clock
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


class _Curve(Settings):
    points: Points
    moves: Literal["per-epoch", "per-step"]

    def position(self, clock: Clock) -> float:
        return clock.epoch_start if self.moves == "per-epoch" else clock.progress


class Stairs(_Curve):
    """Takes each point's value from its position on."""

    kind: Literal["stairs"] = "stairs"
    moves: Literal["per-epoch", "per-step"] = "per-step"

    def at(self, clock: Clock) -> float:
        position = self.position(clock)
        return next(value for start, value in reversed(self.points) if position >= start)


class Ramp(_Curve):
    """Joins the points with straight lines, and stays level after the last."""

    kind: Literal["ramp"] = "ramp"
    moves: Literal["per-epoch", "per-step"] = "per-epoch"

    def at(self, clock: Clock) -> float:
        positions, values = zip(*self.points, strict=True)
        return float(np.interp(self.position(clock), positions, values))


class Cyclic(Settings):
    """Climbs from 0 to 1 at `peak`, then falls to 0 at `end`, while momentum moves the other way.

    From `freeze` on, the cycle stands still, and the value is divided by ten at each of `drops`.
    """

    kind: Literal["cyclic"] = "cyclic"
    peak: Proportion
    end: Proportion = 1.0
    freeze: Proportion = 1.0
    drops: tuple[Proportion, ...] = ()
    momentum_dip: Proportion = 0.1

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

    def fall(self, clock: Clock) -> float | None:
        """How much of the fall is done, or None while the value is not falling."""
        done = (clock.progress - self.peak) / (min(self.end, self.freeze) - self.peak)
        return done if 0 <= done < 1 else None


def _number_or_curve(weight: Any) -> str:
    return "[curve]" if isinstance(weight, Mapping | Settings) else "[number]"


Schedule = Annotated[Stairs | Ramp | Cyclic, Field(discriminator="kind")]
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
