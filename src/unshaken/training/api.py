"""`train` and `resume`."""

import time
from contextlib import nullcontext
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn

from unshaken.errors import InputError
from unshaken.progress import Display
from unshaken.runs import Config, RunFolder, load
from unshaken.runs.loading import built_in_model
from unshaken.runtime import isolated, pick_device, reusing_memory
from unshaken.runtime.hardware import on_this_machine
from unshaken.training.loop import Loop, Run
from unshaken.training.method import Method
from unshaken.training.plan import Objects, make_plan


def train(
    model: nn.Module | str | PathLike[str] | None = None,
    data: Any = "sample",
    *,
    method: str | Method = "fast",
    eps: float | str | None = None,
    norm: str = "linf",
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    augment: str | None = None,
    activation: str | None = None,
    weights: str | PathLike[str] | None = None,
    val: Any = None,
    test: float | None = None,
    select_on: str = "val",
    seed: int = 0,
    device: str | torch.device = "auto",
    precision: str = "auto",
    out: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Run:
    """Train a copy of `model` to withstand changes of size `eps`.

    `model` is an `nn.Module` that takes pixels in [0, 1], or a name. `data` is `(images, labels)`,
    a `Dataset`, a `DataLoader`, an .npz file or a name. `val` is more such data, or how many
    training images to hold out. Settings left at None come from the method and the data. Nothing
    is written unless `out` names a folder.
    """
    names, objects = _sort(model=model, data=data, val=val, method=method)
    config = Config(
        **names,
        eps=eps,
        norm=norm,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        lr=lr,
        augment=augment,
        activation=activation,
        weights=weights and fspath(weights),
        test=test,
        select_on=select_on,
        seed=seed,
        device=str(device),
        precision=precision,
    )
    return train_from(config, out, Display(progress), objects)


def resume(
    folder: str | PathLike[str],
    *,
    model: nn.Module | str | None = None,
    data: Any = None,
    val: Any = None,
    method: Method | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    progress: bool = True,
) -> Run:
    """Continue a run from its last finished epoch. A finished run is only opened.

    Whatever the run took from Python objects or from code, pass again.
    """
    run = RunFolder(folder)
    config, facts = run.config(), run.facts()
    if facts.finished:
        best = load(folder, model=model)
        return Run(best, run.history(), config, facts.best_epoch or 0, [*facts.findings], run.path)
    if model is None:
        model = built_in_model(run, config)
    names, objects = _sort(model=model, data=data, val=val, method=method)
    hardware = on_this_machine(
        str(pick_device(device) if device else config.device), config.precision
    )
    hardware |= {"precision": precision} if precision else {}
    return train_from(
        config.but(**names, **hardware), folder, Display(progress), objects, resuming=True
    )


def train_from(
    config: Config,
    out: str | PathLike[str] | None,
    display: Display,
    objects: Objects | None = None,
    resuming: bool = False,
) -> Run:
    start, objects = time.monotonic(), objects or Objects()
    device = pick_device(config.device)
    folder = None if out is None else RunFolder(out)
    with isolated(config.seed, device):
        plan = make_plan(config, objects, device)
    # Seeded afresh, so that the form in which the data came does not change the run.
    with isolated(config.seed + 1, device), reusing_memory():
        loop = Loop(plan, folder, display, start)
        with folder.training(plan.config, plan.facts, resuming) if folder else nullcontext():
            display.say(plan.describe())
            run = loop.run()
    original = next(objects.model.parameters()) if objects.model is not None else None
    run.model.to("cpu" if original is None else original.device)
    return run


def _sort(**arguments: Any) -> tuple[dict[str, Any], Objects]:
    """Names, which a config can hold, apart from Python objects, which it cannot."""
    names, objects = {}, {}
    for key, value in arguments.items():
        if isinstance(value, str | PathLike):
            names[key] = fspath(value)
        elif isinstance(value, int | float):
            names[key] = value
        elif value is not None:
            objects[key] = value
    if not isinstance(objects.get("method"), Method | None):
        raise InputError("method must be a name, or a value made by unshaken.method(name, ...).")
    return names, Objects(**objects)
