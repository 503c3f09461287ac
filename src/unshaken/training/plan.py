"""What a run is given, and what it is to do once every default is settled."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unshaken.config import FROM_PYTHON, Phase, ResolvedConfig
from unshaken.data import Images
from unshaken.distributed import World
from unshaken.methods.method import Method
from unshaken.models import Provenance, runs_code
from unshaken.runs import RunInfo
from unshaken.runtime import Network, Runtime
from unshaken.threats import Threat
from unshaken.training.order import Order
from unshaken.training.splits import Splits


@dataclass(frozen=True)
class Objects:
    """What a config cannot hold: Python objects in place of its names, and the user's trust."""

    model: nn.Module | None = None
    data: Any = None
    val: Any = None
    extra: Any = None
    teacher: nn.Module | None = None
    method: Method | None = None
    trust: bool = False
    verdict_follows: bool = False
    """The caller goes on to evaluate the run, so some images must be kept for that."""

    @property
    def home(self) -> torch.device:
        """The device of the caller's model, where the trained one is delivered."""
        weights = () if self.model is None else self.model.parameters()
        return next((weight.device for weight in weights), torch.device("cpu"))


@dataclass(frozen=True)
class Plan:
    """A run with every default settled, its data read and its model built."""

    config: ResolvedConfig
    info: RunInfo
    method: Method
    threat: Threat
    model: nn.Module
    runtime: Runtime
    world: World
    splits: Splits
    provenance: Provenance
    """What the model will have seen, also before this run."""
    home: torch.device
    teacher: Network | None

    @property
    def threats(self) -> list[Threat]:
        """Every threat of a union. `threat` is the first."""
        return [*map(Threat.from_text, self.config.threats)] or [self.threat]

    @property
    def training(self) -> Images:
        return self.splits.training

    @property
    def validation(self) -> Images:
        return self.splits.validation

    @property
    def order(self) -> Order:
        return Order(len(self.training), len(self.splits.extra or ()), self.config.extra_share or 0)

    @property
    def index_size(self) -> int:
        """A table with this many rows has one for each `step.index`."""
        return int((self.splits.extra or self.splits.everything).indices.max()) + 1

    @property
    def has_own_network(self) -> bool:
        """Whether its code may change between one call and the next."""
        return self.config.model == FROM_PYTHON or runs_code(self.config.model)

    @property
    def local_batch_size(self) -> int:
        return max(1, self.method.batch_size // self.world.size)

    def phase(self, position: float) -> Phase:
        """The sizes at this share of the run."""
        begun = [phase for phase in self.config.phases or () if phase.start <= position]
        phase = begun[-1] if begun else Phase(start=0)
        return phase.but(batch_size=phase.batch_size or self.method.batch_size)
