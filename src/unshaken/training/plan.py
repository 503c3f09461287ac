"""Check a request and settle every default, before any training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unshaken import models
from unshaken.data import Images, Source, as_floats, open_data
from unshaken.data.augment import AUGMENTATIONS, usual_augmentation
from unshaken.data.holdout import hold_out, usual_validation_size
from unshaken.errors import InputError, choose
from unshaken.runs import Config, Facts, RunFolder, is_run
from unshaken.runs.config import FROM_PYTHON
from unshaken.runs.folder import versions
from unshaken.runs.loading import built_in_model, open_model
from unshaken.runtime import Runtime
from unshaken.threat import Threat
from unshaken.training import presets
from unshaken.training.method import Method

FLAT = ("epochs", "batch_size", "lr")  # settings of a method that a config holds at its top level


@dataclass(frozen=True)
class Objects:
    """Python objects, which stand in for the names in a config."""

    model: nn.Module | None = None
    data: Any = None
    val: Any = None
    method: Method | None = None


@dataclass(frozen=True)
class Plan:
    config: Config
    facts: Facts
    method: Method
    threat: Threat
    model: nn.Module
    runtime: Runtime
    training: Images
    validation: Images

    def describe(self) -> str:
        config, sizes = self.config, self.facts.sizes
        length = f"{config.minutes:g} minutes" if config.minutes else f"{config.epochs} epochs"
        weights = sum(parameter.numel() for parameter in self.model.parameters())
        choosers = "TEST images" if config.select_on == "test" else "validation images"
        return (
            f"model   {config.model}, {weights:,} parameters\n"
            f"data    {config.data}: {sizes['train']:,} training images, "
            f"{sizes['val']:,} {choosers}, {self.facts.classes} classes, augment {config.augment}\n"
            f"threat  {self.threat}\n"
            f"method  {config.method}: {length}, batch size {config.batch_size}, "
            f"{self.method.optimiser.kind} at lr {config.lr:g}, seed {config.seed}\n"
            f"device  {config.device}, {config.precision}"
        )


def make_plan(config: Config, objects: Objects, device: torch.device) -> Plan:
    _check_objects_are_given(config, objects)
    method = _method(config, objects.method)
    source = open_data(config.data if objects.data is None else objects.data)
    threat = source.threat(config.eps, config.norm)
    everything = source.training().packed()
    threat.check(everything.shape)
    augment = config.augment or usual_augmentation(everything.shape, method.light_augmentation)
    choose("augmentation", augment, AUGMENTATIONS)
    if len(everything.labels.unique()) < 2:
        raise InputError("All training images have the same label. Give at least two classes.")
    training, validation, val = _split(source, everything, config, objects.val)

    config = _with_model_named(config, objects, everything, device)
    given = str(config.model) if objects.model is None else objects.model
    model = open_model(given, everything.shape, int(everything.labels.max()) + 1, config.activation)
    if config.weights:
        models.load_weights(model, config.weights)
    dtype = models.parameter_type(model)
    example = as_floats(training.pixels[:2], dtype).to(device)
    classes = models.count_classes(model.to(device, dtype), example)
    models.check_attackable(model, example)
    tests = [source.testing()] if source.has_test_split else []
    _check_splits([everything, validation, *tests], classes)
    hashes = {"data": everything.digest(), "val": validation.digest()}
    hashes["model"] = models.digest(model)
    runtime = Runtime.tuned(model, example, config.precision)

    settled: dict[str, Any] = dict(config) | {
        "data": source.name or FROM_PYTHON,
        "val": val,
        "augment": augment,
        "eps": threat.eps,
        "norm": threat.norm,
        "method": method.name,
        "epochs": None if config.minutes else method.epochs,
        "batch_size": method.batch_size,
        "lr": method.lr,
        "device": str(device),
        "precision": runtime.precision,
        "parts": method.model_dump(mode="json", exclude={"name", *FLAT}),
    }
    facts = Facts(
        image_shape=everything.shape,
        classes=classes,
        class_names=source.class_names,
        sizes={"train": len(training), "val": len(validation)},
        hashes=hashes,
        versions=versions(),
    )
    return Plan(Config(**settled), facts, method, threat, model, runtime, training, validation)


def _check_splits(splits: list[Images], classes: int) -> None:
    for images in splits:
        images.check_labels(classes)
        if images.shape != splits[0].shape:
            raise InputError(
                f"The training images have shape {splits[0].shape}, but the validation or test "
                f"images have {images.shape}. Resize them to one size."
            )


def _method(config: Config, given: Method | None) -> Method:
    flat = {key: value for key in FLAT if (value := getattr(config, key)) is not None}
    if given is not None:
        return given.but(**flat)
    if config.method not in presets.PRESETS and {"attack", "loss", "schedule"} <= set(config.parts):
        return presets.method("at").but(**config.parts | flat | {"name": config.method})
    return presets.method(config.method).but(**{str(k): v for k, v in config.parts.items()} | flat)


def _check_objects_are_given(config: Config, objects: Objects) -> None:
    for key in "model", "data", "val":
        if getattr(config, key) == FROM_PYTHON and getattr(objects, key) is None:
            raise InputError(f"This run's {key} was a Python object. Pass it again as {key}.")


def _with_model_named(
    config: Config, objects: Objects, images: Images, device: torch.device
) -> Config:
    """A run folder stands for its own network and its best weights."""
    name = config.model or models.usual_model(images.shape, device)
    if objects.model is not None:
        name = FROM_PYTHON
    elif name not in models.ARCHITECTURES and is_run(name):
        run = RunFolder(name)
        origin, weights = run.config(), config.weights or str(run.weights("best"))
        name = built_in_model(run, origin)
        config = config.but(activation=origin.activation, weights=weights)
    built_in = name != FROM_PYTHON and not models.names_code(name)
    if config.activation and not built_in:
        raise InputError("activation applies only to the named networks. Leave it out.")
    return config.but(
        model=models.portable_name(name),
        activation=(config.activation or "relu") if built_in else None,
        weights=config.weights and str(Path(config.weights).resolve()),
    )


def _split(
    source: Source, images: Images, config: Config, given: Any
) -> tuple[Images, Images, float | str | None]:
    """The images to train on, those to validate on, and how a config names the latter."""
    if config.test:
        if source.has_test_split:
            raise InputError(f"{source.name} has its own test split, so leave `test` out.")
        images, _ = hold_out(images, config.test)
    if config.select_on == "test":
        if not source.has_test_split:
            raise InputError('select_on="test" needs data with a test split. Leave it out.')
        return images, source.testing(), None
    if given is not None or isinstance(config.val, str):
        val = open_data(config.val if given is None else given)
        if val.name is not None and val.name == source.name:
            raise InputError(
                "val names the training data. Leave it out, or give a number of images to hold out."
            )
        return images, val.splits.get("val", val.testing)(), val.name or FROM_PYTHON
    if config.val is None and {"val", "test"} <= source.splits.keys():
        return images, source.splits["val"](), None
    size = config.val or usual_validation_size(len(images))
    return *hold_out(images, size), size
