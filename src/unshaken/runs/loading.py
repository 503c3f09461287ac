"""Open the model in a run folder."""

import copy
from os import PathLike

import torch
from torch import nn

from unshaken import models
from unshaken.errors import InputError, choose
from unshaken.runs.config import Config
from unshaken.runs.folder import RunFolder, is_run
from unshaken.runtime import isolated


def load(
    folder: str | PathLike[str],
    which: str = "best",
    *,
    live: bool = False,
    model: nn.Module | str | None = None,
) -> nn.Module:
    """A run's model, in eval mode.

    `which` is "best" or "last". For a method that averages, `live=True` gives the weights that
    were being trained. A run of your own network needs it again as `model`, which is not changed.
    """
    run = RunFolder(folder)
    config, facts = run.config(), run.facts()
    choose("checkpoint", which, dict.fromkeys(("best", "last")))
    weights = run.weights(which, live and bool(config.parts.get("averaging")))
    if not weights.exists():
        raise InputError(f"{run.path} has no {weights.name} yet. Resume the run to finish it.")
    with isolated(0, torch.device("cpu")):
        if model is None:
            model = built_in_model(run, config)
        network = open_model(model, facts.image_shape, facts.classes, config.activation)
        return models.load_weights(network, weights).eval()


def built_in_model(run: RunFolder, config: Config) -> str:
    """The run's own name for its network, unless opening that would run someone's code."""
    if config.model is None or models.names_code(config.model) or is_run(config.model):
        origin = f"comes from {config.model!r}" if config.model else "was a Python object"
        raise InputError(
            f"The network of {run.path} {origin}, and opening a run never runs code that it "
            "names. Pass the network again: model=... in Python, or --model FILE.py:CALLABLE."
        )
    return config.model


def open_model(
    model: nn.Module | str | PathLike[str],
    shape: tuple[int, ...],
    classes: int,
    activation: str | None = None,
) -> nn.Module:
    """A module of our own to change, from any way of naming one."""
    if isinstance(model, nn.Module):
        return copy.deepcopy(model)
    if not isinstance(model, str | PathLike):
        raise InputError(f"model must be an nn.Module or a name, not {type(model).__name__}.")
    name = str(model)
    if name not in models.ARCHITECTURES and is_run(name):
        return load(name)
    if models.names_code(name):
        return models.import_model(name)
    return models.build(name, shape, classes, activation or "relu")
