"""Open the model in a run folder."""

from os import PathLike
from pathlib import Path

import torch
from torch import nn

from unshaken import models
from unshaken.errors import InputError, choose
from unshaken.runs.config import FROM_PYTHON, Config
from unshaken.runs.folder import RunFolder
from unshaken.runtime import duplicate, isolated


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
    name = config.model or FROM_PYTHON
    if name == FROM_PYTHON or models.names_code(name):
        raise InputError(
            f"The network of {run.path} is {name}, and opening a run never runs code that it "
            "names. Pass the network again: model=... in Python, or --model FILE.py:CALLABLE."
        )
    return name


def open_model(
    model: nn.Module | str | PathLike[str],
    shape: tuple[int, ...],
    classes: int,
    activation: str | None = None,
) -> nn.Module:
    """A module of our own to change, from any way of naming one."""
    if isinstance(model, nn.Module):
        return duplicate(model)
    if not isinstance(model, str | PathLike):
        raise InputError(f"model must be an nn.Module or a name, not {type(model).__name__}.")
    name = str(model)
    if models.names_code(name):
        return models.import_model(name)
    if name not in models.ARCHITECTURES and (Path(name).exists() or len(Path(name).parts) > 1):
        raise InputError(
            f"{name} is not a run folder: there is no config.yaml in it. Check the path."
        )
    return models.build(name, shape, classes, activation or "relu")
