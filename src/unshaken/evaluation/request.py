"""From the ways of naming a model, data and budgets to the things themselves, checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.data import Images, ImageSize, Source, as_floats, loaded, open_data
from unshaken.data.holdout import hold_out
from unshaken.errors import InputError, listing
from unshaken.evaluation import findings
from unshaken.evaluation.candidate import Candidate
from unshaken.evaluation.subject import PROBE_IMAGES, Subject, examined
from unshaken.models.classes import matched
from unshaken.progress import Display
from unshaken.runs import RunFolder
from unshaken.runs.config import FROM_PYTHON
from unshaken.runtime import ALONE, Team, isolated, reusing_memory
from unshaken.runtime.memory import advising_on_memory
from unshaken.settings import Count, Seed, Settings
from unshaken.threat import Threat


class Options(Settings):
    seed: Seed
    device: str
    limit: Count | None = None
    batch_size: Count | None = None
    image_size: ImageSize | None = None
    labels: dict[str | int, int | str] | None = None
    resize: bool = True
    """Bring arrays to the size that the model was trained for."""
    progress: bool = False


@dataclass(frozen=True)
class Request:
    model: nn.Module
    images: Images
    source: Source
    threats: list[Threat]
    """From the largest budget down."""
    device: torch.device
    findings: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        return models.parameter_type(self.model)

    def batch(self, rows: slice) -> tuple[Tensor, Tensor]:
        pixels, labels = self.images.read(rows).to(self.device), self.images.labels[rows]
        return as_floats(pixels, self.dtype).contiguous(), labels.to(self.device)


@contextmanager
def opened(
    candidate: Candidate,
    data: Any,
    eps: Any,
    norm: str | None,
    options: Options,
    team: Team = ALONE,
) -> Iterator[tuple[Request, Subject]]:
    """Everything checked and examined, and the caller shielded from what follows."""
    device, display = team.device(options.device), Display(options.progress and team.leads)
    with (
        isolated(options.seed, device),
        reusing_memory(),
        advising_on_memory("Lower batch_size, the number of images in one pass."),
    ):
        whole = _open(candidate, data, eps, norm, options, device)
        request = replace(whole, images=whole.images.limited(options.limit))
        probe, _ = request.batch(slice(PROBE_IMAGES))
        with examined(request.model, probe, request.threats[0], options.batch_size) as subject:
            intake, numbered = candidate.intake_with(subject.classes), request.source.numbered
            images = matched(request.images, intake, subject.classes, options.labels, numbered)
            images.check_labels(subject.classes)
            _tell_matches(request.images, images, display)
            images = loaded(images, display, team, keep=team.size == 1)
            doubts = [*request.findings, *_familiar(candidate, whole.images, images)]
            yield replace(request, images=images, findings=doubts), subject


def _open(
    candidate: Candidate,
    data: Any,
    eps: Any,
    norm: str | None,
    options: Options,
    device: torch.device,
) -> Request:
    run, doubts = candidate.run, []
    if not run and data is None:
        candidate.design  # noqa: B018 (a mistyped run folder is the likelier mistake)
        raise InputError(f"{candidate.name} is not a run folder, so data must be given.")
    source = _run_source(run, candidate.moved_data) if run and data is None else open_data(data)
    if options.resize:
        source = candidate.intake.frame(source, options.image_size, candidate.design.channels)
    images = _held_out(run, source) if run and data is None else source.testing()
    if run:
        config, facts = run.config(), run.facts()
        if eps is None and (norm or config.norm).lower() == config.norm:
            eps = config.eps
        norm, doubts = norm or config.norm, list(facts.findings)
    budgets = list(eps) if isinstance(eps, list | tuple) and eps else [eps]
    threats = sorted({source.threat(e, norm or "linf") for e in budgets}, key=lambda t: -t.eps)
    threats[0].check(images.shape)
    model = candidate.design.as_saved(images.shape)
    return Request(model, images, source, threats, device, doubts)


def _run_source(run: RunFolder, moved: str | None) -> Source:
    if (name := moved or run.config().data) == FROM_PYTHON:
        raise InputError(f"{run.path} was trained on Python objects. Pass test images as data.")
    return open_data(name)


def _held_out(run: RunFolder, source: Source) -> Images:
    """The run's test images: never those that it trained on."""
    config, facts = run.config(), run.facts()
    if config.test:
        as_trained = source.framed(facts.framing).training()
        if as_trained.digest() != facts.hashes["data"]:
            raise InputError(
                f"{source.name} has changed since {run.path} held its test images out of it. "
                "Restore it, or pass other test images as data."
            )
        images = as_trained if source.framing == facts.framing else source.training()
        return hold_out(images, config.test)[1]
    if not source.has_test_split:
        raise InputError(f"{run.path} trained on all of {source.name}. Pass test images as data.")
    return source.testing()


def _familiar(candidate: Candidate, whole: Images, chosen: Images) -> Iterator[str]:
    if not (run := candidate.run or candidate.origin):
        return
    if (seen := run.seen()) is not None:
        count = int(torch.isin(chosen.fingerprints(), seen).sum())
    else:  # format 1 knows only whole splits, and only arrays
        splits = run.facts().hashes.values() if run.config().select_on == "val" else ()
        count = len(chosen) * (not whole.paths and whole.digest() in splits)
    if count:
        yield findings.seen_in_training(count, len(chosen))


def _tell_matches(given: Images, matching: Images, display: Display) -> None:
    if given.class_names and not torch.equal(given.labels, matching.labels):
        pairs = dict(zip(given.labels.tolist(), matching.labels.tolist(), strict=True))
        theirs = matching.class_names or ()
        lines = (f"{given.class_names[a]} is {b} ({theirs[b]})" for a, b in pairs.items())
        display.say(f"Among the model's classes, {listing(lines)}.")
