"""Give evaluation, prediction and export one view of a trained model, however it was named."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from torch import nn

from unshaken import models
from unshaken.config import ModelOptions
from unshaken.errors import InputError
from unshaken.models import ModelSpec, Preprocessing, Provenance
from unshaken.runs.folder import RunFolder, is_run, run_of
from unshaken.runs.loading import load
from unshaken.runtime import duplicate

ModelName = str | PathLike[str]


@dataclass(frozen=True)
class LoadedModel:
    """This reads a trained model on first use. A run folder also supplies data and a budget."""

    model: Callable[..., Any] | ModelName
    options: ModelOptions = field(default_factory=ModelOptions)
    moved_data: str | None = None
    """This is the new location of a run's data, if it has moved."""
    same_test_images: bool = False
    """Refuse test images other than those that the run began with."""

    @classmethod
    def of(cls, model: "AnyModel", keywords: dict[str, Any]) -> "LoadedModel":
        """Wrap the model, and remove the model's options from `keywords`."""
        options = ModelOptions(**ModelOptions.take(keywords))
        return model if isinstance(model, LoadedModel) else cls(model, options)

    @property
    def run(self) -> RunFolder | None:
        if not isinstance(self.model, str | PathLike) or self.model in models.ARCHITECTURES:
            return None
        return RunFolder(self.model) if is_run(self.model) else None

    @property
    def name(self) -> str:
        if isinstance(self.model, str | PathLike):
            return fspath(self.model)
        return getattr(self.model, "__name__", type(self.model).__name__)

    @property
    def preprocessing(self) -> Preprocessing:
        return self._origin.info().preprocessing if self._origin else self.spec.preprocessing

    def preprocessing_with(self, classes: int) -> Preprocessing:
        return self.preprocessing if self._origin else self.spec.saved_preprocessing(classes)

    @cached_property
    def provenance(self) -> Provenance:
        run = self._origin or self.run
        return run.provenance() if run else self.spec.provenance

    @cached_property
    def spec(self) -> ModelSpec:
        model, given, activation = self.model, self.options, self.options.activation
        if run := self.run:
            if given.mean is not None or given.std is not None:
                raise InputError("A run's model takes pixels as they are. Leave mean and std out.")
            model = load(
                run.path, given.which, live=given.live, model=given.network, trust=given.trust
            )
        elif given.network is not None or given.live or given.which != "best":
            raise InputError(
                f"{self.name} is not a run folder, so it has no checkpoints to choose."
            )
        elif isinstance(model, nn.Module):
            model = duplicate(model) if given.weights else model
        elif self._origin and self._origin.config().model == model:
            activation = activation or self._origin.config().activation
        scaling = given.mean, given.std
        return ModelSpec(
            model, given.weights, activation, *scaling, given.trust, output=given.output
        )

    @property
    def _origin(self) -> RunFolder | None:
        """Return the run whose folder holds the weights file."""
        return run_of(self.options.weights)


AnyModel = Callable[..., Any] | ModelName | LoadedModel
