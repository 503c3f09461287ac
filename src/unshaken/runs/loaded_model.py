"""A model that is to be evaluated or used, however it was named."""

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from torch import nn

from unshaken import models
from unshaken.errors import InputError
from unshaken.models import ModelSpec, Preprocessing, Provenance
from unshaken.runs import RunFolder, is_run, load
from unshaken.runs.folder import run_of
from unshaken.runtime import duplicate

ModelName = str | PathLike[str]


@dataclass(frozen=True)
class LoadedModel:
    """A run folder also supplies data and a budget."""

    model: nn.Module | ModelName
    weights: ModelName | None = None
    network: nn.Module | str | None = None
    """For a run of the user's own network: that network."""
    which: str = "best"
    live: bool = False
    activation: str | None = None
    mean: Any = None
    std: Any = None
    trust: bool = False
    moved_data: str | None = None
    """Where a run's data is now."""
    same_test_images: bool = False
    """Refuse test images other than those that the run began with."""

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str | PathLike | None):
            raise InputError("weights must be the path of a file. Load a state dict yourself.")

    @classmethod
    def of(cls, model: "nn.Module | ModelName | LoadedModel", **details: Any) -> "LoadedModel":
        given = {key: value for key, value in details.items() if value is not None}
        return replace(model, **given) if isinstance(model, LoadedModel) else cls(model, **given)

    @property
    def run(self) -> RunFolder | None:
        if not isinstance(self.model, str | PathLike) or self.model in models.ARCHITECTURES:
            return None
        return RunFolder(self.model) if is_run(self.model) else None

    @property
    def name(self) -> str:
        if isinstance(self.model, str | PathLike):
            return fspath(self.model)
        return type(self.model).__name__

    @property
    def preprocessing(self) -> Preprocessing:
        return self.origin.info().preprocessing if self.origin else self.spec.preprocessing

    @property
    def provenance(self) -> Provenance:
        run = self.origin or self.run
        return run.provenance() if run else self.spec.provenance

    def preprocessing_with(self, classes: int) -> Preprocessing:
        return self.preprocessing if self.origin else self.spec.saved_preprocessing(classes)

    @cached_property
    def spec(self) -> ModelSpec:
        model, activation = self.model, self.activation
        if run := self.run:
            if self.mean is not None or self.std is not None:
                raise InputError("A run's model takes pixels as they are. Leave mean and std out.")
            model = load(run.path, self.which, live=self.live, model=self.network, trust=self.trust)
        elif self.network is not None or self.live or self.which != "best":
            raise InputError(
                f"{self.name} is not a run folder, so it has no checkpoints to choose."
            )
        elif isinstance(model, nn.Module):
            model = duplicate(model) if self.weights else model
        elif self.origin and self.origin.config().model == model:
            activation = activation or self.origin.config().activation
        return ModelSpec(model, self.weights, activation, self.mean, self.std, self.trust)

    @property
    def origin(self) -> RunFolder | None:
        return run_of(self.weights)
