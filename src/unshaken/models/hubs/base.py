"""The interface that every model hub implements."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from unshaken.models.layers import Shape
from unshaken.models.preprocessing import Preprocessing

UNTRAINED = ".untrained"

Blueprint = dict[str, Any]
"""A blueprint is the config that rebuilds a network offline, where its name is not enough."""


@dataclass(frozen=True)
class ModelCard:
    """A model card holds what the publisher says about a network's input and output."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocessing: Preprocessing
    blueprint: Blueprint | None = None
    bgr: bool = False
    """The channels are reversed after `mean` and `std`, which are in RGB order, are applied."""


@dataclass(frozen=True)
class BuildRequest:
    """This holds the arguments for building a hub's network."""

    shape: Shape
    classes: int | None
    """If this differs from the network's own count, it gets a new head."""
    trained: bool
    blueprint: Blueprint | None


class Hub(Protocol):
    """A hub describes and builds the pretrained networks of one library."""

    def card(self, name: str) -> ModelCard: ...

    def build(self, name: str, request: BuildRequest) -> nn.Module: ...
