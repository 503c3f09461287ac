"""Resolve and check an evaluation's arguments: the model, the data and the budgets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.config import FROM_PYTHON, EvaluationOptions, ResizeOptions, VerdictOptions
from unshaken.data import Images, Source, as_floats, open_data, read_files
from unshaken.data.labels import renumbered
from unshaken.data.sampling import in_proportion
from unshaken.distributed import SINGLE_PROCESS, World
from unshaken.errors import InputError, listing
from unshaken.evaluation import findings
from unshaken.evaluation.target_model import PROBE_IMAGES, TargetModel, examined
from unshaken.evaluation.targeting import class_number
from unshaken.findings import Finding
from unshaken.models.class_order import labelled_for
from unshaken.progress import Display
from unshaken.runs import RunFolder
from unshaken.runs.loaded_model import LoadedModel
from unshaken.runtime import isolated, reusing_memory
from unshaken.runtime.memory import advising_on_memory
from unshaken.statistics import is_skewed
from unshaken.threats import Threat


@dataclass(frozen=True)
class Request:
    """The model, images and threats of one evaluation, loaded and checked."""

    model: nn.Module
    images: Images
    source: Source
    threats: list[Threat]
    """Sorted from the largest budget down."""
    device: torch.device
    findings: list[Finding] = field(default_factory=list)
    sample: dict[str, Any] = field(default_factory=dict)
    """How the images were sampled from the data, and their indices in it."""
    union: list[Threat] = field(default_factory=list)
    """Any further threats that an image must survive."""
    target: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return models.parameter_type(self.model)

    def batch(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        pixels, labels = self.images.read(rows).to(self.device), self.images.labels[rows]
        return as_floats(pixels, self.dtype).contiguous(), labels.to(self.device)


@contextmanager
def open_request(
    loaded: LoadedModel,
    data: Any,
    eps: Any,
    norm: str | None,
    options: EvaluationOptions,
    world: World = SINGLE_PROCESS,
    progress: bool = False,
    resizes: bool = True,
    verdict: VerdictOptions = VerdictOptions(),  # noqa: B008 (frozen)
) -> Iterator[tuple[Request, TargetModel]]:
    """Yield the request and its examined model. The caller's random state is restored on exit.

    With `resizes`, arrays are resized to the size that the model was trained for.
    """
    device, display = world.device(options.device), Display(progress and world.is_leader)
    with (
        isolated(options.seed, device),
        reusing_memory(),
        advising_on_memory("Lower batch_size, the number of images in one pass."),
    ):
        eps, norm, union = _first_and_others(loaded, eps, norm, verdict.threats)
        whole = _open(loaded, data, eps, norm, options, device, resizes)
        for threat in union:
            threat.check(whole.images.shape)
        rows = _chosen_rows(whole.images.labels, options)
        probe, _ = whole.batch(rows[:PROBE_IMAGES])
        with examined(whole.model, probe, whole.threats[0], options.batch_size) as target_model:
            labelled = labelled_for(
                lambda pixels: target_model.classify(as_floats(pixels.to(device), whole.dtype))[0],
                whole.images,
                loaded.preprocessing_with(target_model.classes),
                target_model.classes,
                options.labels,
                whole.source.numbered,
                whole.source.from_folders,
            )
            labelled.check_labels(target_model.classes)
            _show_class_matches(whole.images, labelled, display)
            if loaded.same_test_images:
                _check_unchanged(loaded, labelled)
            target = verdict.target
            if target is not None:
                target = class_number(target, labelled.class_names, target_model.classes)
            if target is not None and resizes:
                labelled = _without_class(labelled, target)
                rows = _chosen_rows(labelled.labels, options)
            images = read_files(labelled.select(rows), display, world, keep=world.size == 1)
            found = [*loaded.provenance.found, *loaded.spec.findings]
            found += _sample_findings(images, labelled, options)
            already_said = any(each.code == "selected-on-test" for each in found)
            if not already_said and (count := loaded.provenance.count_seen(images, whole.images)):
                found.append(findings.seen_in_training(count, len(images)))
            sample = _describe_sample(images, labelled, options)
            request = replace(whole, images=images, findings=found, sample=sample)
            yield replace(request, union=union, target=target), target_model


def _first_and_others(
    loaded: LoadedModel, eps: Any, norm: str | None, texts: tuple[str, ...]
) -> tuple[Any, str | None, list[Threat]]:
    """Return the budget and norm of the first threat, and the others of a union."""
    if texts and (eps is not None or norm):
        raise InputError("threats takes the place of eps and norm. Leave those out.")
    if eps is None and not norm and not texts and loaded.run:
        texts = loaded.run.config().threats
    if not texts:
        return eps, norm, []
    first, *others = dict.fromkeys(map(Threat.from_text, texts))
    return first.eps, first.norm, others


def _without_class(images: Images, target: int) -> Images:
    """The target's own images need no attack to reach it."""
    if not len(rows := (images.labels != target).nonzero().squeeze(1)):
        raise InputError("Every image is of the target class already. Choose another target.")
    return images.select(rows)


def _open(
    loaded: LoadedModel,
    data: Any,
    eps: Any,
    norm: str | None,
    options: EvaluationOptions,
    device: torch.device,
    resizes: bool,
) -> Request:
    run = loaded.run
    if not run and data is None:
        loaded.spec  # noqa: B018 (a mistyped run folder is the likelier mistake)
        raise InputError(f"{loaded.name} is not a run folder, so data must be given.")
    source = _run_source(run, loaded.moved_data) if run and data is None else open_data(data)
    if resizes:
        stated = ResizeOptions.of(options)
        source = loaded.preprocessing.applied_to(source, stated, loaded.spec.channels)
    images = _held_out(run, source) if run and data is None else source.testing()
    if run:
        config = run.config()
        if eps is None and (norm or config.norm).lower() == config.norm:
            eps = config.eps
        norm = norm or config.norm
    budgets = list(eps) if isinstance(eps, list | tuple) and eps else [eps]
    threats = sorted({source.threat(e, norm or "linf") for e in budgets}, key=lambda t: -t.eps)
    threats[0].check(images.shape)
    model = loaded.spec.as_saved(images.shape)
    return Request(model, images, source, threats, device)


def _run_source(run: RunFolder, moved: str | None) -> Source:
    if (name := moved or run.config().data) == FROM_PYTHON:
        raise InputError(f"{run.path} was trained on Python objects. Pass test images as data.")
    return open_data(name)


def _held_out(run: RunFolder, source: Source) -> Images:
    """Return the run's test images, which it never trained on."""
    config, info = run.config(), run.info()
    if config.test:
        as_trained = source.resized(info.resize).training()
        if as_trained.class_names and info.class_names:  # a user's head may have its own order
            as_trained = renumbered(as_trained, info.class_names)
        if as_trained.digest() != info.hashes["data"]:
            raise InputError(
                f"{source.name} has changed since {run.path} held its test images out of it. "
                "Restore it, or pass other test images as data."
            )
        images = as_trained if source.resize == info.resize else source.training()
        return images.select(run.split_rows(as_trained.labels)["test"])
    if not source.has_test_split:
        raise InputError(f"{run.path} trained on all of {source.name}. Pass test images as data.")
    return source.testing()


def _check_unchanged(loaded: LoadedModel, images: Images) -> None:
    assert loaded.run is not None
    if (saved := loaded.run.info().hashes.get("test")) and images.digest() != saved:
        raise InputError(
            f"The test images have changed since {loaded.name} began. Restore them to resume "
            "it, or use eval, which takes the current images."
        )


def _chosen_rows(labels: Tensor, options: EvaluationOptions) -> Tensor:
    if options.limit and options.limit < len(labels):
        return in_proportion(labels, options.limit)
    return torch.arange(len(labels))[: options.first]


def _describe_sample(chosen: Images, whole: Images, options: EvaluationOptions) -> dict[str, Any]:
    how = "all" if len(chosen) == len(whole) else "first" if options.first else "in proportion"
    return {"sampling": how, "total": len(whole), "indices": chosen.indices.tolist()}


def _sample_findings(
    chosen: Images, whole: Images, options: EvaluationOptions
) -> Iterator[Finding]:
    if options.first and is_skewed(chosen.labels, whole.labels):
        yield findings.skewed_sample(len(chosen))
    classes = len(whole.labels.unique())
    if missing := classes - len(chosen.labels.unique()):
        yield findings.untested_classes(missing, classes)


def _show_class_matches(given: Images, matching: Images, display: Display) -> None:
    if given.class_names and not torch.equal(given.labels, matching.labels):
        pairs = dict(zip(given.labels.tolist(), matching.labels.tolist(), strict=True))
        theirs = matching.class_names or ()
        lines = (f"{given.class_names[a]} is {b} ({theirs[b]})" for a, b in pairs.items())
        display.say(f"Among the model's classes, {listing(lines)}.")
