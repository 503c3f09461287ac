"""`train` and `resume`."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch import nn

from unshaken.config import Config
from unshaken.distributed import World, join_world
from unshaken.errors import InputError, require
from unshaken.methods.method import Method
from unshaken.progress import Display
from unshaken.runs import RunFolder, load
from unshaken.runs.loading import built_in_model
from unshaken.runtime import Runtime, isolated, reusing_memory
from unshaken.runtime.hardware import on_this_machine
from unshaken.runtime.memory import advising_on_memory
from unshaken.settings import Role, with_keywords
from unshaken.training.callbacks import Callback
from unshaken.training.checkpoints import names_to_repeat
from unshaken.training.loop import Loop, Run
from unshaken.training.output_folder import OutputFolder
from unshaken.training.plan import Objects, Plan
from unshaken.training.planning import make_plan
from unshaken.training.summary import summary


@with_keywords(Config)
def train(
    model: nn.Module | str | PathLike[str] | None = None,
    data: Any = "sample",
    *,
    method: str | Method = "fast",
    val: Any = None,
    extra: Any = None,
    teacher: nn.Module | str | PathLike[str] | None = None,
    trust: bool = False,
    distributed: bool | None = None,
    out: str | PathLike[str] | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train a copy of `model` to withstand changes of size `eps`.

    `model` is an `nn.Module` that takes pixels in [0, 1], or a name. `data` is `(images, labels)`,
    a `Dataset`, a `DataLoader`, a folder, a file or a name. `val` is more such data, or how many
    training images to hold out. `extra` is more data that is only trained on, and `teacher` a
    robust model to learn from. Settings left at None come from the method, the model and the
    data. Nothing is written unless `out` names a folder.
    """
    names, objects = _names_and_objects(
        trust, model=model, data=data, val=val, extra=extra, teacher=teacher, method=method
    )
    config = Config(**names, **Config.take(settings))
    output = None if out is None else OutputFolder(Path(out))
    return train_from(config, output, objects, join_world(distributed), progress, callbacks)


@with_keywords(Config, role=Role.RESUMABLE)
def resume(
    folder: str | PathLike[str],
    *,
    model: nn.Module | str | None = None,
    data: Any = None,
    val: Any = None,
    extra: Any = None,
    teacher: nn.Module | str | None = None,
    method: Method | str | None = None,
    trust: bool = False,
    distributed: bool | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Continue a run from its last checkpoint. A finished run is only opened.

    Whatever the run took from Python objects or from code, pass again. Settings that are left
    out keep their saved values.
    """
    run, world = RunFolder(folder), join_world(distributed)
    config, info = run.config(), run.info()
    if info.finished:
        return _finished(run, model, trust)
    if model is None:
        model = built_in_model(run, config)
    named = {"method": method, "teacher": teacher}
    for key in names_to_repeat(config):
        if named[key] is None:
            raise InputError(
                f"The {key} of {run.path} is {getattr(config, key)}, and resuming a run never runs "
                f"code that it names. Pass the {key} again: {key}=... in Python, or --{key}."
            )
    names, objects = _names_and_objects(
        trust, model=model, data=data, val=val, extra=extra, teacher=teacher, method=method
    )
    changes = Config.take(settings)
    if "device" in changes:
        world.device(changes["device"])  # one that is asked for must be there
    place = str(changes.pop("device", config.device))
    if world.size > 1 and place.startswith("cuda"):
        place = f"cuda:{world.local_rank}"
    request = Config(**dict(config) | on_this_machine(place, config.precision) | names | changes)
    output = OutputFolder(run.path, resuming=True)
    return train_from(request, output, objects, world, progress, callbacks)


def train_from(
    config: Config,
    output: OutputFolder | None,
    objects: Objects,
    world: World,
    progress: bool,
    callbacks: Callback | Sequence[Callback] = (),
) -> Run:
    start, display = time.monotonic(), Display(progress and world.is_leader)
    callbacks = _checked_callbacks(config, output, callbacks)
    device, stored = world.device(config.device), None
    if output and output.resuming and RunFolder(output.path).state.exists():
        stored = RunFolder(output.path)
    begun = output.unfinished_runs() if output and world.is_leader else []
    with isolated(config.seed, device), reusing_memory(), ExitStack() as stack:
        with advising_on_memory("Lower image_size, or use a smaller model."):
            plan = _checked_across_processes(
                make_plan(config, objects, device, world, display, stored, begun)
            )
            loop = Loop(plan, display, start, callbacks)
        folder = world.on_leader(lambda: stack.enter_context(output.held(plan))) if output else None
        if folder and world.on_leader(lambda: folder.info().finished):
            # A run delivers the plain layout, and channels-last would round differently.
            model = Runtime(device).arrange(plan.model).to(plan.home)
            return _finished(folder, model, objects.trust)
        display.say(summary(plan))
        return loop.run(folder)


def _finished(run: RunFolder, model: nn.Module | str | None, trust: bool) -> Run:
    best, info = load(run.path, model=model, trust=trust), run.info()
    return Run(best, run.history(), run.config(), info.best_epoch or 0, info.found, run.path)


def _checked_across_processes(plan: Plan) -> Plan:
    """Refuse processes whose data or settings differ, since they would silently go wrong."""
    hashes = plan.info.hashes
    ours = plan.config.model_dump(exclude={*Config.about(Role.PATH)})
    plans = plan.world.all_gather(ours | {"data": hashes["data"], "val": hashes["val"]})
    if differing := [key for key in plans[0] if any(each[key] != plans[0][key] for each in plans)]:
        raise InputError(f"The processes differ in: {', '.join(differing)}. Give all the same.")
    return plan


def _checked_callbacks(
    config: Config, output: OutputFolder | None, callbacks: Callback | Sequence[Callback]
) -> Sequence[Callback]:
    if config.tensorboard:
        require("tensorboard", "tensorboard")
        if output is None:
            raise InputError("TensorBoard's files need a folder to go to. Give out as well.")
    listed: Any = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    if not all(map(callable, listed)):
        raise InputError("callbacks must be functions that take an unshaken.Epoch.")
    return listed


def _names_and_objects(trust: bool, **arguments: Any) -> tuple[dict[str, Any], Objects]:
    """Separate names, which a config can hold, from Python objects, which it cannot."""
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
    return names, Objects(**objects, trust=trust)
