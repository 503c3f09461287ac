"""Check a request and settle every default, before any training."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.certification.certifier import Certifier
from unshaken.config import FORMAT, FROM_PYTHON, Config, ResizeOptions, ResolvedConfig
from unshaken.data import Resize, Source, as_floats, open_data, read_files
from unshaken.distributed import World
from unshaken.errors import InputError
from unshaken.models import ModelSpec, Preprocessing, Provenance, hubs
from unshaken.models.adapters import as_module
from unshaken.models.class_order import numbered_for_head
from unshaken.models.pretrained import looks_trained
from unshaken.progress import Display
from unshaken.runs import RunFolder, RunInfo
from unshaken.runs.folder import run_of, versions
from unshaken.runtime import Runtime, duplicate, evaluation_mode, isolated
from unshaken.runtime.memory import activation_bytes, host_memory, largest_activation, memory_in_use
from unshaken.threats import Threat
from unshaken.training import defaults, fine_tuning
from unshaken.training.method_choice import (
    display_name,
    method_hashes,
    saved_parts,
    starting_method,
    with_changes,
)
from unshaken.training.plan import Objects, Plan
from unshaken.training.splits import Splits, split, with_extra
from unshaken.training.teacher import Teacher, open_teacher
from unshaken.user_code import names_code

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
    begun: Sequence[tuple[ResolvedConfig, RunInfo]] = (),
) -> Plan:
    """`resumed` is a run that has a checkpoint, which makes starting weights needless.

    `begun` are the unfinished runs in the output folder.
    """
    stored, method_is_given = resumed.info() if resumed else None, objects.method is not None
    _check_objects_are_given(config, objects)
    base = starting_method(config, objects.method)
    method = with_changes(base, config, method_is_given)
    source = open_data(config.data if objects.data is None else objects.data)
    threats = _threats(config, source)
    threat = threats[0]
    config = config if objects.model is None else config.but(model=None)
    config = defaults.from_names(config, source, not stored and objects.model is None)

    # The model says how it wants its images, and the images say which head it needs.
    spec = _spec(config, objects, stored)
    wanted = stored.preprocessing if stored else spec.preprocessing if spec else Preprocessing()
    source = wanted.applied_to(source, ResizeOptions.of(config), spec.channels if spec else None)
    images = source.training()
    for each in threats:
        each.check(images.shape)
    if spec and spec.keeps_head:
        images = numbered_for_head(images, spec, wanted.class_names, device)
    load = partial(read_files, display=display, world=world)
    splits = split(
        source,
        images,
        config,
        objects.val,
        load,
        needs_test=objects.verdict_follows and not stored,
        most_validated=method.selection.images,
        resumed=resumed,
    )
    splits = with_extra(splits, source, config, objects.extra, load, display.say)
    if spec is None:
        config = defaults.with_usual_model(config, splits, method, device, world, begun)
        display.say(f"Chose {config.model} for this device, this data and the run's length.")
        spec = _spec(config, objects, stored)
    assert spec is not None
    model, example, classes = _checked_model(spec, splits, device)

    if config.certify and not method.certificates(threat.eps):  # refuse it before the long wait
        with evaluation_mode(model), isolated(0, device):
            Certifier(model, example)
    for finding in spec.findings:
        display.say(f"! {finding}")
    teacher = open_teacher(
        config, objects.teacher, objects.trust, splits.everything, example, classes
    )
    method.check_teacher(teacher)
    if (pretrained := config.fine_tune) is None:
        pretrained = spec.pretrained or looks_trained(model)
    if pretrained:
        base = fine_tuning.as_begun(base, config.parts) if resumed else base
        base = fine_tuning.adapted(base, model, splits, threats)
        method = with_changes(base, config, method_is_given)
    hashes = splits.hashes() | {"model": models.digest(model)}
    hashes |= {"teacher": models.digest(teacher.network.module)} if teacher else {}
    hashes |= method_hashes(config, method, method_is_given)
    info = RunInfo(
        image_shape=images.shape,
        classes=classes,
        class_names=images.class_names,
        sizes={"train": len(splits.training), "val": len(splits.validation)}
        | ({"extra": len(splits.extra)} if splits.extra else {}),
        hashes=hashes,
        versions=versions(),
        resize=source.resize,
        bgr=spec.scaling.bgr,
        blueprint=stored.blueprint if stored else spec.card.blueprint if spec.from_hub else None,
        method=display_name(method),
        structure=hashlib.sha256(str(model).encode()).hexdigest(),
    )
    runtime = Runtime.tuned(model, example, config.precision)
    runtime = replace(runtime, micro_batch_size=config.micro_batch_size)
    usual_augmentation = partial(defaults.augmentation, source, splits.training, method, pretrained)
    chosen = {
        "format": FORMAT,
        "model": config.model or FROM_PYTHON,
        "activation": spec.usual_activation,
        **spec.scaling.model_dump(exclude={"bgr"}),
        "fine_tune": pretrained,
        **(teacher.settings if teacher else {}),
        "data": source.name or FROM_PYTHON,
        "image_size": source.resize and source.resize.size,
        **splits.settings,
        "augment": config.augment or world.on_leader(usual_augmentation),
        "eps": threat.eps,
        "norm": threat.norm,
        "method": config.method if names_code(config.method) else method.name,
        "epochs": None if config.minutes else method.epochs,
        "batch_size": method.batch_size,
        "lr": method.lr,
        "parts": saved_parts(method),
        "device": str(device) if world.size == 1 else device.type,
        "precision": runtime.precision,
    }
    resolved = ResolvedConfig(**dict(config) | chosen)
    provenance = _provenance(splits, resumed or run_of(config.weights) or spec, teacher)
    plan = Plan(
        resolved,
        info,
        method,
        threat,
        model,
        runtime,
        world,
        splits,
        provenance,
        objects.home,
        teacher.network if teacher else None,
    )
    _check_sizes(plan, example)
    if pretrained and not stored:
        fine_tuning.start_head(model, splits.training, runtime, example.dtype)
    return plan


def _threats(config: Config, source: Source) -> list[Threat]:
    if not config.threats:
        return [source.threat(config.eps, config.norm)]
    threats = [*map(Threat.from_text, config.threats)]
    if config.eps is not None and Threat.parse(config.eps, config.norm) != threats[0]:
        raise InputError("threats takes the place of eps and norm. Leave those out.")
    return threats


def _spec(config: Config, objects: Objects, stored: RunInfo | None) -> ModelSpec | None:
    model = config.model if objects.model is None else objects.model
    if model is None:
        return None
    if stored and isinstance(model, str) and hubs.names_hub(model):
        model = model.removesuffix(hubs.UNTRAINED) + hubs.UNTRAINED
    return ModelSpec(
        duplicate(as_module(model)) if isinstance(model, nn.Module) else model,
        None if stored else config.weights,
        config.activation,
        config.mean,
        config.std,
        objects.trust,
        stored.blueprint if stored else None,
        stored.bgr if stored else None,
        config.output,
    )


def _checked_model(
    spec: ModelSpec, splits: Splits, device: torch.device
) -> tuple[nn.Module, Tensor, int]:
    """The model on the device, two images that it takes, and its number of classes."""
    images = splits.everything
    model = spec.for_training(images.shape, images.classes)
    if next(model.parameters(), None) is None:
        raise InputError(
            "The model has nothing to train. Training needs an nn.Module with parameters, which "
            "a function, an ONNX file and frozen TorchScript are not."
        )
    dtype = models.parameter_type(model)
    example = as_floats(splits.training.read(slice(2)), dtype).to(device)
    classes = models.count_classes(model.to(device, dtype), example)
    models.check_attackable(model, example)
    splits.check(classes)
    return model, example, classes


def _provenance(
    splits: Splits, start: RunFolder | ModelSpec, teacher: Teacher | None
) -> Provenance:
    earlier = start.provenance() if isinstance(start, RunFolder) else start.provenance
    earlier = Provenance.joined([earlier, *([teacher.provenance] if teacher else [])])
    seen = filter(None, (splits.training, splits.validation, splits.extra))
    return earlier.with_findings(()).having_seen(*(each.fingerprints() for each in seen))


def _check_objects_are_given(config: Config, objects: Objects) -> None:
    for key in "model", "data", "val", "extra", "teacher":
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
            _check_memory(plan, images, max(plan.order.batch_sizes(phase.batch_size or 1)))


def _check_memory(plan: Plan, example: Tensor, batch_size: int) -> None:
    """The factors are fitted to the measured peaks of convolutional networks and a ViT."""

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
