"""Settle the method and the network's name, from a config and what it leaves open."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unshaken import models
from unshaken.data import Source
from unshaken.methods import presets
from unshaken.methods.method import Method
from unshaken.runs import Config, RunFolder, is_run
from unshaken.runs.loading import built_in_model

FLAT = ("epochs", "batch_size", "lr")  # settings of a method that a config holds at its top level


def method_of(
    config: Config, given: Method | None, adapt: Callable[[Method], Method] | None = None
) -> Method:
    """`adapt` gives other defaults, for whatever the user has not changed."""
    flat = {key: value for key in FLAT if (value := getattr(config, key)) is not None}
    parts = {str(key): value for key, value in config.parts.items()} if given is None else {}
    if given is None and config.method not in presets.PRESETS and _spells_out(parts):
        given = presets.method("at").but(name=config.method)
    method = presets.method(given or config.method)
    if adapt and (preset := presets.PRESETS.get(method.name)):
        method = adapt(method).but(
            **{key: value for key, value in method if value != getattr(preset, key)}
        )
    return method.but(**parts | flat)


def saved_parts(method: Method) -> dict[str, Any]:
    return method.model_dump(mode="json", exclude={"name", *FLAT})


def with_run_resolved(config: Config, source: Source) -> Config:
    """A run folder as the model stands for its own network and its best weights."""
    name = config.model
    if name and name not in models.ARCHITECTURES and is_run(name):
        run = RunFolder(name)
        origin, sides = run.config(), run.info().image_shape[1:]
        config = config.but(
            model=built_in_model(run, origin),
            activation=origin.activation,
            weights=config.weights or str(run.weights("best")),
            image_size=config.image_size or origin.image_size or (source.own_resize and sides),
        )
    return config.but(
        model=config.model and models.portable_name(config.model),
        weights=config.weights and str(Path(config.weights).expanduser().resolve()),
    )


def _spells_out(parts: Mapping[str, Any]) -> bool:
    return {"attack", "loss", "schedule"} <= parts.keys()
