"""From the ways of naming a model, data and budgets to the things themselves."""

from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.data import Images, Source, as_floats, open_data
from unshaken.data.holdout import hold_out
from unshaken.errors import InputError
from unshaken.evaluation import findings
from unshaken.runs import RunFolder, is_run, load
from unshaken.runs.config import FROM_PYTHON
from unshaken.runs.loading import open_model
from unshaken.threat import Threat

ModelName = str | PathLike[str]


@dataclass(frozen=True)
class Candidate:
    """A model to evaluate. A run folder also supplies data and a budget."""

    model: nn.Module | ModelName
    weights: ModelName | None = None
    network: nn.Module | str | None = None
    """For a run of the user's own network: that network."""
    which: str = "best"
    live: bool = False
    activation: str | None = None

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

    def open(self, images: Images) -> nn.Module:
        run = self.run
        if not run and (self.network is not None or self.live or self.which != "best"):
            raise InputError(
                f"{self.name} is not a run folder, so it has no checkpoints to choose."
            )
        if isinstance(self.model, nn.Module):
            return self.model
        if run or models.names_code(self.name):
            if self.activation:
                raise InputError("activation applies only to the named networks. Leave it out.")
            model = models.import_model(self.name) if not run else self._from_run(run)
        else:
            model = self._named_network(images.shape)
        return (model if self.weights is None else models.load_weights(model, self.weights)).eval()

    def _from_run(self, run: RunFolder) -> nn.Module:
        return load(run.path, self.which, live=self.live, model=self.network)

    def _named_network(self, shape: tuple[int, ...]) -> nn.Module:
        """With the class count of its weights, which the test labels need not reach."""
        with torch.device("meta"):
            *_, last = open_model(self.model, shape, 2).state_dict()
        if self.weights is None:
            raise InputError(
                f"{self.name} is an untrained network. Add weights, or pass a run folder."
            )
        weights, folder = models.read_weights(self.weights), Path(self.weights).parent
        classes = next(
            (len(bias) for key, bias in weights.items() if key in (last, f"module.{last}")), 2
        )
        activation = self.activation or (is_run(folder) and RunFolder(folder).config().activation)
        return open_model(self.model, shape, classes, activation or None)


@dataclass(frozen=True)
class Request:
    model: nn.Module
    images: Images
    source: Source
    threats: list[Threat]
    """From the largest budget down."""
    device: torch.device
    findings: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        return models.parameter_type(self.model)

    def batch(self, rows: slice) -> tuple[Tensor, Tensor]:
        labels = self.images.labels[rows]
        pixels = self.images.pixels[slice(*rows.indices(len(self.images)))].to(self.device)
        return as_floats(pixels, self.dtype).contiguous(), labels.to(self.device)


def open_request(
    candidate: Candidate,
    data: Any,
    eps: Any,
    norm: str | None,
    limit: int | None,
    device: torch.device,
) -> Request:
    doubts = []
    if run := candidate.run:
        config, facts = run.config(), run.facts()
        if eps is None and (norm or config.norm).lower() == config.norm:
            eps = config.eps
        source, images = _run_data(run) if data is None else _given_data(data)
        norm, doubts = norm or config.norm, list(facts.findings)
        if config.select_on == "val" and images.digest() in facts.hashes.values():
            doubts.append(findings.SEEN_IN_TRAINING)
    elif data is None:
        raise InputError(f"{candidate.name} is not a run folder, so data must be given.")
    else:
        source, images = _given_data(data)
    budgets = list(eps) if isinstance(eps, list | tuple) and eps else [eps]
    threats = sorted({source.threat(e, norm or "linf") for e in budgets}, key=lambda t: -t.eps)
    threats[0].check(images.shape)
    model = candidate.open(images)
    return Request(model, images.first(limit or len(images)), source, threats, device, doubts)


def _given_data(data: Any) -> tuple[Source, Images]:
    source = open_data(data)
    return source, source.testing()


def _run_data(run: RunFolder) -> tuple[Source, Images]:
    """The run's test images: never those that it trained on."""
    config = run.config()
    if config.data == FROM_PYTHON:
        raise InputError(f"{run.path} was trained on Python objects. Pass test images as data.")
    source = open_data(config.data)
    if config.test:
        everything = source.training()
        if everything.digest() != run.facts().hashes["data"]:
            raise InputError(
                f"{source.name} has changed since {run.path} held its test images out of it. "
                "Restore it, or pass other test images as data."
            )
        return source, hold_out(everything, config.test)[1]
    if not source.has_test_split:
        raise InputError(f"{run.path} trained on all of {source.name}. Pass test images as data.")
    return source, source.testing()
