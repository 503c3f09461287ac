"""What every hub offers."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from unshaken.models.layers import Shape
from unshaken.models.preprocessing import Preprocessing

UNTRAINED = ".untrained"

Blueprint = dict[str, Any]
"""What rebuilds a network without a connection, where its name is not enough."""


@dataclass(frozen=True)
class Card:
    """What the publisher says about a network's input and output."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: Preprocessing
    blueprint: Blueprint | None = None
    bgr: bool = False
    """The channels are reversed after `mean` and `std`, which are in RGB order, are applied."""


@dataclass(frozen=True)
class Order:
    shape: Shape
    classes: int | None
    """If this differs from the network's own count, it gets a new head."""
    trained: bool
    blueprint: Blueprint | None


class Hub(Protocol):
    def card(self, name: str) -> Card: ...

    def build(self, name: str, order: Order) -> nn.Module: ...
