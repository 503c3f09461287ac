"""Check a request and settle every default, before any training."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.data import Images, Resize, Source, as_floats, open_data, read_files
from unshaken.data.augment import AUGMENTATIONS, FROM_FILES, usual_augmentation
from unshaken.data.labels import relabelled
from unshaken.data.mirroring import mirroring_is_safe
from unshaken.distributed import World
from unshaken.errors import InputError, choose
from unshaken.methods.method import Method
from unshaken.models import ModelSpec, Preprocessing, Provenance, hubs
from unshaken.models.class_order import better_fit, in_text_order
from unshaken.models.spec import in_catalogue, is_pretrained
from unshaken.progress import Display
from unshaken.runs import Config, RunFolder, RunInfo
from unshaken.runs.config import FORMAT, FROM_PYTHON
from unshaken.runs.folder import run_of, versions
from unshaken.runtime import Runtime, duplicate, evaluation_mode
from unshaken.runtime.hardware import at_least_two
from unshaken.runtime.memory import activation_bytes, host_memory, largest_activation, memory_in_use
from unshaken.training import fine_tuning
from unshaken.training.defaults import method_of, saved_parts, with_run_resolved
from unshaken.training.plan import Objects, Plan
from unshaken.training.splits import Splits, split

# Beside a pass's activations, in a step: the attack's points, bounds and gradients; the weights'
# gradients, moments, averages and checkpoints; and the optimisers' code and the kernels' caches.
IMAGE_COPIES, WORKING_COPIES, WEIGHT_COPIES, LOADED_LATER = 14, 6, 6, 400 * 2**20


def make_plan(
    config: Config,
    objects: Objects,
    device: torch.device,
    world: World,
    display: Display,
    resumed: RunFolder | None = None,
) -> Plan:
    """`resumed` is a run that has a checkpoint, which makes starting weights needless."""
    stored = resumed.info() if resumed else None
    _check_objects_are_given(config, objects)
    requested = method_of(config, objects.method)
    source = open_data(config.data if objects.data is None else objects.data)
    threat = source.threat(config.eps, config.norm)
    config = _completed(config, objects, source, fresh=stored is None)

    # The model says how it wants its images, and the images say which head it needs.
    spec = _spec(config, objects, stored)
    preprocessing = (
        stored.preprocessing if stored else spec.preprocessing if spec else Preprocessing()
    )
    source = preprocessing.applied_to(source, config.image_size, spec.channels if spec else None)
    images = source.training()
    threat.check(images.shape)
    if spec and spec.keeps_head and preprocessing.class_names:
        images = _numbered_as_the_head(images, preprocessing.class_names)
    elif spec and spec.keeps_head:
        images = _in_the_heads_order(images, spec, device)
    config = config.but(augment=_named_augmentation(config, source))
    splits = split(
        source,
        images,
        config,
        objects.val,
        partial(read_files, display=display, world=world),
        needs_test=objects.verdict_follows and not stored,
        most_validated=requested.selection.images,
        resumed=resumed,
    )
    if not config.augment:
        usual = partial(_usual_augmentation, config, source, splits.training, requested)
        config = config.but(augment=world.on_leader(usual))
    if spec is None:
        config = _with_usual_model(config, images.shape, device, requested.name)
        spec = _spec(config, objects, stored)
    assert spec is not None
    model, example, classes = _checked_model(spec, splits, device)

    pretrained = is_pretrained(config.model or "", config.weights)
    adapt = partial(fine_tuning.adapted, model=model, splits=splits)
    method = method_of(config, objects.method, adapt if pretrained else None)
    info = RunInfo(
        image_shape=images.shape,
        classes=classes,
        class_names=images.class_names,
        sizes={"train": len(splits.training), "val": len(splits.validation)},
        hashes=splits.hashes() | {"model": models.digest(model)},
        versions=versions(),
        resize=source.resize,
        bgr=spec.scaling.bgr,
        blueprint=stored.blueprint if stored else spec.card.blueprint if spec.from_hub else None,
    )
    runtime = Runtime.tuned(model, example, config.precision)
    runtime = replace(runtime, micro_batch_size=config.micro_batch_size)
    config = config.but(
        **_of_model(config, spec),
        **_of_method(config, method),
        format=FORMAT,
        data=source.name or FROM_PYTHON,
        image_size=source.resize and source.resize.size,
        **splits.settings,
        eps=threat.eps,
        norm=threat.norm,
        device=str(device) if world.size == 1 else device.type,
        precision=runtime.precision,
    )
    provenance = _provenance(config, splits, resumed or run_of(config.weights) or spec)
    plan = Plan(
        config, info, method, threat, model, runtime, world, splits, provenance, objects.home
    )
    _check_sizes(plan, example)
    if pretrained and not stored:
        fine_tuning.start_head(model, splits.training, runtime, example.dtype)
    return plan


def _completed(config: Config, objects: Objects, source: Source, fresh: bool) -> Config:
    """With what follows from the names alone."""
    if objects.model is not None:
        return with_run_resolved(config.but(model=None), source)
    config = with_run_resolved(config, source)
    from_scratch = fresh and not config.weights and in_catalogue(config.model or "")
    return _with_usual_pipeline(config, source) if from_scratch else config


def _with_usual_model(
    config: Config, shape: tuple[int, ...], device: torch.device, method: str
) -> Config:
    """SiLU pays in the long runs that a GPU allows. Published methods keep their papers' ReLU."""
    smooth = method == "fast" and device.type != "cpu" and not config.weights
    activation = config.activation or ("silu" if smooth else None)
    return config.but(model=models.usual_model(shape, device), activation=activation)


def _named_augmentation(config: Config, source: Source) -> str | None:
    if name := config.augment or source.usual.get("augment"):
        choose("augmentation", name, AUGMENTATIONS)
    if name == FROM_FILES and not source.own_resize:
        raise InputError(f"{FROM_FILES} cuts from picture files. For arrays, use crop-flip.")
    return name


def _usual_augmentation(config: Config, source: Source, images: Images, method: Method) -> str:
    widens = bool(method.guard) and not is_pretrained(config.model or "", config.weights)
    return usual_augmentation(
        images.shape,
        method.light_augmentation,
        widens,
        lambda: source.usual.get("mirror") or mirroring_is_safe(images),
    )


def _provenance(config: Config, splits: Splits, start: RunFolder | ModelSpec) -> Provenance:
    earlier = start.provenance() if isinstance(start, RunFolder) else start.provenance
    seen = [splits.training.fingerprints()]
    if config.select_on == "val":  # otherwise its verdict is labelled anyway
        seen.append(splits.validation.fingerprints())
    return earlier.with_findings(()).having_seen(*seen)


def _in_the_heads_order(images: Images, spec: ModelSpec, device: torch.device) -> Images:
    """A user's trained network may count numbered classes as torchvision does: 0, 1, 10."""
    classes = len(images.class_names or ())
    if (other := in_text_order(images, classes)) is None:
        return images
    model = spec.for_training(images.shape, classes)
    dtype = models.parameter_type(model)

    def predict(pixels: Tensor) -> Tensor:
        batch = as_floats(pixels, dtype).to(device)
        models.count_classes(model.to(device, dtype), batch[:2])
        with evaluation_mode(model), torch.no_grad():
            return Runtime(device).forward(model, at_least_two(batch))[: len(batch)].argmax(1)

    return better_fit(predict, images, other) or images


def _checked_model(
    spec: ModelSpec, splits: Splits, device: torch.device
) -> tuple[nn.Module, Tensor, int]:
    """The model on the device, two images that it takes, and its number of classes."""
    images = splits.everything
    model = spec.for_training(
        images.shape, len(images.class_names or ()) or int(images.labels.max()) + 1
    )
    dtype = models.parameter_type(model)
    example = as_floats(splits.training.read(slice(2)), dtype).to(device)
    classes = models.count_classes(model.to(device, dtype), example)
    models.check_attackable(model, example)
    splits.check(classes)
    return model, example, classes


def _of_model(config: Config, spec: ModelSpec) -> dict[str, Any]:
    name, scaling = config.model or FROM_PYTHON, spec.scaling.model_dump(exclude={"bgr"})
    return {"model": name, "activation": spec.usual_activation, **scaling}


def _of_method(config: Config, method: Method) -> dict[str, Any]:
    return {
        "method": method.name,
        "epochs": None if config.minutes else method.epochs,
        "batch_size": method.batch_size,
        "lr": method.lr,
        "parts": saved_parts(method),
    }


def _spec(config: Config, objects: Objects, stored: RunInfo | None) -> ModelSpec | None:
    model = config.model if objects.model is None else objects.model
    if model is None:
        return None
    if stored and isinstance(model, str) and hubs.names_hub(model):
        model = model.removesuffix(hubs.UNTRAINED) + hubs.UNTRAINED
    return ModelSpec(
        duplicate(model) if isinstance(model, nn.Module) else model,
        None if stored else config.weights,
        config.activation,
        config.mean,
        config.std,
        objects.trust,
        stored.blueprint if stored else None,
        stored.bgr if stored else None,
    )


def _numbered_as_the_head(images: Images, names: tuple[str, ...]) -> Images:
    """Some of a model's own classes keep their outputs. Other classes take them over in order."""
    if not images.class_names or not set(images.class_names) <= set(names):
        return images
    return relabelled(images, {name: number for number, name in enumerate(names)}, names)


def _with_usual_pipeline(config: Config, source: Source) -> Config:
    """What a named set prescribes for a network that is trained from scratch."""
    usual = {key: source.usual.get(key) for key in ("mean", "std") if getattr(config, key) is None}
    if config.phases is None and not config.image_size and "phases" in source.usual:
        chosen = {"batch_size": None} if config.batch_size else {}
        usual["phases"] = [phase | chosen for phase in source.usual["phases"]]
    return config.but(**usual)


def _check_objects_are_given(config: Config, objects: Objects) -> None:
    for key in "model", "data", "val":
        if getattr(config, key) == FROM_PYTHON and getattr(objects, key) is None:
            raise InputError(f"This run's {key} was a Python object. Pass it again as {key}.")


def _check_sizes(plan: Plan, example: Tensor) -> None:
    """The system would kill a process that outgrows memory, and leave no advice behind."""
    for start in {0.0, *(phase.start for phase in plan.config.phases or ())}:
        phase, images = plan.phase(start), example
        if phase.image_size:
            images = Resize(size=phase.image_size).batch(example)
            models.count_classes(plan.model, images)
        if phase.batch_size == 1:
            models.check_trains_on_one(plan.model, images)
        if example.device.type == "cpu":
            _check_memory(plan, images, min(phase.batch_size or 1, len(plan.training)))


def _check_memory(plan: Plan, example: Tensor, batch_size: int) -> None:
    """The factors are fitted to the peaks that benchmarks/memory.py measures."""

    def forward(images: Tensor) -> Tensor:
        return plan.runtime.forward(plan.model, plan.runtime.place(images))

    with evaluation_mode(plan.model):
        # A blurred attack keeps more than a training pass, and each layer needs room to work in.
        passes = (len(plan.method.views) + 0.5) * activation_bytes(forward, example)
        each = passes + WORKING_COPIES * largest_activation(forward, example)
    count = batch_size / plan.world.size
    weights = sum(weight.nbytes for weight in plan.model.parameters())
    fixed: float = memory_in_use() + LOADED_LATER + WEIGHT_COPIES * weights
    fixed += count * IMAGE_COPIES * example[0].nbytes
    needed = fixed + each * min(count, plan.config.micro_batch_size or count)
    if needed > (room := host_memory() / plan.world.local_size):
        fitting = int((room - fixed) / each)
        advice = f"Set micro_batch_size to {max(2, fitting)} or less, which keeps the batch size"
        advice += (
            ", or lower image_size." if fitting >= 2 else ", and lower batch_size or image_size."
        )
        raise InputError(
            f"Training needs about {needed / 2**30:.1f} GiB, and there are {room / 2**30:.1f}. "
            + advice
        )
