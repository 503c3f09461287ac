"""Open the model in a run folder."""

from os import PathLike

import torch
from torch import nn

from unshaken import models
from unshaken.config import FROM_PYTHON, ResolvedConfig
from unshaken.errors import InputError, choose
from unshaken.runs.folder import RunFolder
from unshaken.runtime import duplicate, isolated


def load(
    folder: str | PathLike[str],
    which: str = "best",
    *,
    live: bool = False,
    model: nn.Module | str | None = None,
    trust: bool = False,
) -> nn.Module:
    """Load a run's model, in eval mode.

    `which` is "best" or "last". For a method that averages, `live=True` gives the weights that were
    being trained. A run of your own network needs it again as `model`, which is not changed.
    """
    run = RunFolder(folder)
    config, info = run.config(), run.info()
    choose("checkpoint", which, dict.fromkeys(("best", "last")))
    averaged = bool(config.parts.get("averaging")) or run.weights(which, live=True).exists()
    weights = run.weights(which, live and averaged)
    if not weights.exists():
        raise InputError(f"{run.path} has no {weights.name} yet. Resume the run to finish it.")
    network = duplicate(model) if isinstance(model, nn.Module) else model
    network = built_in_model(run, config) if network is None else network
    named = isinstance(network, str) and network == config.model
    activation = config.activation if named else None
    with isolated(0, torch.device("cpu")):
        spec = models.ModelSpec(network, weights, activation, trust=trust, blueprint=info.blueprint)
        trained = spec.as_saved(info.image_shape, info.classes).eval()
        spec.check_signature(trained, info.image_shape)
    return run.provenance().attach(info.preprocessing.attach(trained))


def needs_code(name: str) -> bool:
    return name == FROM_PYTHON or models.runs_code(name)


def built_in_model(run: RunFolder, config: ResolvedConfig) -> str:
    """Return the name of the run's network. Refuse one that would run someone's code."""
    name = config.model
    if needs_code(name):
        raise InputError(
            f"The network of {run.path} is {name}, and opening a run never runs code that it "
            "names. Pass the network again: model=... in Python, or --model FILE.py:CALLABLE."
        )
    return name
