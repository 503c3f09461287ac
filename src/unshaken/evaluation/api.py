"""`evaluate` and `attack`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import attacks, models
from unshaken.attacks import AttackFunction, Spsa, Square, Transfer
from unshaken.data.spool import Spool
from unshaken.errors import InputError
from unshaken.evaluation import findings, pictures, suites
from unshaken.evaluation.chunks import Outcome, chunks, settle
from unshaken.evaluation.request import Candidate, ModelName, Request, open_request
from unshaken.evaluation.result import Evaluation, Tally
from unshaken.evaluation.store import Store, save_verdict
from unshaken.evaluation.subject import PROBE_IMAGES, Subject, examined
from unshaken.evaluation.suites import Stage, SuiteEntry
from unshaken.progress import Display, Tick, portion
from unshaken.runtime import isolated, pick_device, reusing_memory
from unshaken.settings import Count, Seed, Settings
from unshaken.threat import parse_eps

Budget = float | str


class Limits(Settings):
    seed: Seed
    limit: Count | None = None
    batch_size: Count | None = None


def evaluate(
    model: nn.Module | ModelName | Candidate,
    data: Any = None,
    *,
    eps: Budget | Sequence[Budget] | None = None,
    norm: str | None = None,
    suite: SuiteEntry | Sequence[SuiteEntry] = "standard",
    seed: int = 0,
    limit: int | None = None,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    out: str | PathLike[str] | None = None,
    png: bool = False,
    progress: bool = True,
) -> Evaluation:
    """Find out on how many images `model` withstands every change of size `eps`.

    `model` is an `nn.Module` that takes pixels in [0, 1], or a name. A run folder supplies its own
    test data, `eps` and `norm`; otherwise `norm` is "linf". Several budgets give a curve, and the
    largest gives the verdict. `suite` is a suite, an attack, or a list of them. With `out`, the
    verdict and the examples are kept in that folder, and an interrupted call continues there.
    """
    start, gradients_were_off = time.monotonic(), not torch.is_grad_enabled()
    Limits(seed=seed, limit=limit, batch_size=batch_size)
    entries = suites.entries(suite)
    if png and out is None:
        raise InputError("PNG files need a folder to go to. Give out as well.")
    with ExitStack() as stack:
        request, subject = stack.enter_context(
            opened(model, data, eps, norm, seed, device, limit, batch_size)
        )
        if png:
            pictures.check_channels(request.images.shape)
        entries = [_with_source(entry, request, stack) for entry in entries]
        stages = [suites.stage(entry) for entry in entries]
        suite_name = " + ".join(stage.name for stage in stages)
        hashes = {"model": models.digest(request.model), "data": request.images.digest()}
        store = None if out is None else Store(Path(out).expanduser())
        if store:
            budgets = [f"{threat.norm} {threat.eps!r}" for threat in request.threats]
            identity = {**hashes, "budget": budgets, "suite": suite_name, "seed": seed}
            sources = (entry.source.model for entry in entries if isinstance(entry, Transfer))
            identity["source model"] = [models.digest(source) for source in sources]
            logits = subject.judge(request.batch(slice(PROBE_IMAGES))[0])[1]
            stack.enter_context(store.evaluating(identity, logits))

        tally, overhead = Tally(request.images, request.threats, request.dtype), subject.passes
        for outcome, clean in _outcomes(request, subject, stages, seed, store, Display(progress)):
            tally.add(outcome, clean)
        tally.findings += [*subject.findings, *request.findings]
        if gradients_were_off:
            tally.findings.append(findings.NO_GRAD)
        if not any(stage.thorough for stage in stages):
            tally.findings.append(findings.weak_suite(suite_name))
        names = request.source.class_names
        result = tally.result(
            names,
            subject.classes,
            suite=suite_name,
            seed=seed,
            passes=overhead + tally.passes,
            seconds=time.monotonic() - start,
            model={"name": _candidate(model).name, "sha256": hashes["model"]},
            data={"name": request.source.name, "sha256": hashes["data"], "class_names": names},
        )
        return _keep(result, store, tally.examples, request, subject, png) if store else result


def attack(
    model: nn.Module | ModelName,
    images: Any,
    labels: Any,
    name: str = "pgd",
    *,
    eps: Budget,
    norm: str = "linf",
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    **options: Any,
) -> Tensor:
    """One attack's result for each image: floats in [0, 1], channels first, within the budget.

    `options` are the attack's own, such as `steps` and `restarts`.
    """
    Limits(seed=seed, batch_size=batch_size)
    chosen = attacks.named(name, **options)
    with ExitStack() as stack:
        request, subject = stack.enter_context(
            opened(model, (images, labels), parse_eps(eps), norm, seed, device, None, batch_size)
        )
        (threat,), size = request.threats, subject.batch_size
        run = _with_source(chosen, request, stack)
        assert callable(run)
        if subject.blind and not isinstance(run, Square | Spsa | Transfer):
            raise InputError(
                f"No gradient reaches the model's input, so {name} would do nothing. "
                "Use square, spsa or transfer."
            )
        home = images.device if isinstance(images, Tensor) else "cpu"
        shape = (len(request.images), *request.images.shape)
        results = torch.empty(shape, dtype=request.dtype, device=home)
        for first in range(0, len(results), size):
            rows = slice(first, first + size)
            clean, classes = request.batch(rows)
            results[rows] = threat.around(clean).project(run(subject, clean, classes, threat))
        return results


@contextmanager
def opened(
    model: nn.Module | ModelName | Candidate,
    data: Any,
    eps: Any,
    norm: str | None,
    seed: int,
    device: str | torch.device,
    limit: int | None,
    batch_size: int | None,
) -> Iterator[tuple[Request, Subject]]:
    """Everything checked and examined, and the caller shielded from what follows."""
    place = pick_device(device)
    with isolated(seed, place), reusing_memory():
        request = open_request(_candidate(model), data, eps, norm, limit, place)
        probe, _ = request.batch(slice(PROBE_IMAGES))
        with examined(request.model, probe, request.threats[0], batch_size) as subject:
            request.images.check_labels(subject.classes)
            yield request, subject


def _candidate(model: nn.Module | ModelName | Candidate) -> Candidate:
    return model if isinstance(model, Candidate) else Candidate(model)


def _with_source(entry: SuiteEntry, request: Request, stack: ExitStack) -> str | AttackFunction:
    """A transfer attack's source model gets the same examination as the target."""
    if not isinstance(entry, Transfer):
        return entry
    probe, _ = request.batch(slice(PROBE_IMAGES))
    model = Candidate(entry.source).open(request.images)
    source = stack.enter_context(examined(model, probe, request.threats[0]))
    request.images.check_labels(source.classes, "the source model")
    return entry.but(source=source)


def _outcomes(
    request: Request,
    subject: Subject,
    stages: Sequence[Stage],
    seed: int,
    store: Store | None,
    display: Display,
) -> Iterator[tuple[Outcome, Tensor]]:
    def compute(number: int, images: Tensor, labels: Tensor, tick: Tick) -> Outcome:
        # Each chunk has its own seed, so resuming does not change the result.
        with isolated((seed * 1_000_003 + number + 1) % 2**63, request.device):
            return settle(subject, request.threats, stages, images, labels, tick)

    pieces = chunks(request.images)
    with display.task("Attacking") as advance:
        for number, rows in enumerate(pieces):
            images, labels = request.batch(rows)
            work = partial(compute, number, images, labels, portion(advance, number, len(pieces)))
            yield store.remembered(number, work) if store else work(), images


def _keep(
    result: Evaluation, store: Store, examples: Spool, request: Request, subject: Subject, png: bool
) -> Evaluation:
    store.save_examples(examples)
    if png and (
        spoilt := pictures.save_pictures(
            store.folder, result, request.images, subject, request.threats[0]
        )
    ):
        result = replace(result, findings=[*result.findings, findings.spoilt_pictures(spoilt)])
    save_verdict(result, store.folder)
    return result
