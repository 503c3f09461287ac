"""What a run is given, and what it is to do once every default is settled."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from unshaken.data import Images
from unshaken.runs import Config, Facts
from unshaken.runs.config import Phase
from unshaken.runtime import Runtime, Team
from unshaken.threat import Threat
from unshaken.training.method import Method


@dataclass(frozen=True)
class Objects:
    """What a config cannot hold: Python objects in place of its names, and the user's trust."""

    model: nn.Module | None = None
    data: Any = None
    val: Any = None
    method: Method | None = None
    trust: bool = False
    verdict_follows: bool = False
    """The caller goes on to evaluate the run, so some images must be kept for that."""

    @property
    def home(self) -> torch.device:
        """Where the caller gets the trained model: beside the one that they gave."""
        weights = () if self.model is None else self.model.parameters()
        return next((weight.device for weight in weights), torch.device("cpu"))


@dataclass(frozen=True)
class Plan:
    config: Config
    facts: Facts
    method: Method
    threat: Threat
    model: nn.Module
    runtime: Runtime
    team: Team
    training: Images
    validation: Images
    home: torch.device

    @property
    def local_batch_size(self) -> int:
        return max(1, self.method.batch_size // self.team.size)

    def phase(self, position: float) -> Phase:
        """The sizes at this share of the run."""
        begun = [phase for phase in self.config.phases or () if phase.start <= position]
        phase = begun[-1] if begun else Phase(start=0)
        return phase.but(batch_size=phase.batch_size or self.method.batch_size)
