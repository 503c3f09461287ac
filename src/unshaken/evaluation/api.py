"""The entry points `evaluate`, which measures robust accuracy, and `attack`."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import attacks, models
from unshaken.attacks import AttackFunction, Transfer
from unshaken.certification import smoothing
from unshaken.certification.certifier import Certifier
from unshaken.config import EvaluationOptions, ModelOptions, VerdictOptions
from unshaken.data.image_buffer import ImageBuffer
from unshaken.distributed import join_world
from unshaken.errors import InputError
from unshaken.evaluation import findings, suites
from unshaken.evaluation.chunks import Job
from unshaken.evaluation.description import arguments, describe_data, describe_model
from unshaken.evaluation.png import check_channels, save_pngs
from unshaken.evaluation.request import Request, open_request
from unshaken.evaluation.result import Evaluation
from unshaken.evaluation.result_builder import ResultBuilder
from unshaken.evaluation.scheduling import outcomes
from unshaken.evaluation.store import Store, save_verdict
from unshaken.evaluation.suites import SuiteEntry
from unshaken.evaluation.target_model import PROBE_IMAGES, TargetModel, examined
from unshaken.evaluation.targeting import Towards
from unshaken.parsing import parse_eps
from unshaken.progress import Display
from unshaken.runs.loaded_model import AnyModel, LoadedModel, ModelName
from unshaken.settings import with_keywords

Budget = float | str


@with_keywords(VerdictOptions, EvaluationOptions, ModelOptions)
def evaluate(
    model: AnyModel,
    data: Any = None,
    *,
    eps: Budget | Sequence[Budget] | None = None,
    norm: str | None = None,
    suite: SuiteEntry | Sequence[SuiteEntry] = "standard",
    distributed: bool | None = None,
    out: str | PathLike[str] | None = None,
    png: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Measure the share of images that `model` classifies correctly under attack within `eps`.

    `model` is an `nn.Module` that takes pixels in [0, 1], or a name. A run folder supplies its own
    test data, `eps` and `norm`; otherwise `norm` is "linf". Several budgets give a curve, and the
    largest gives the verdict. `certify` adds a proven lower bound.
    `suite` is a suite, an attack, or a list of them. `limit` samples that many images in the
    classes' proportions, and `first` takes that many from the start. With `out`, the verdict and
    the examples are kept in that folder, and an interrupted call continues there.
    """
    start, gradients_were_off = time.monotonic(), not torch.is_grad_enabled()
    loaded = LoadedModel.of(model, settings)
    options = EvaluationOptions(**EvaluationOptions.take(settings))
    asked = VerdictOptions(**VerdictOptions.take(settings))
    entries, world = suites.entries(suite), join_world(distributed)
    if png and out is None:
        raise InputError("PNG files need a folder to go to. Give out as well.")
    with ExitStack() as stack:
        request, target_model = stack.enter_context(
            open_request(loaded, data, eps, norm, options, world, progress, verdict=asked)
        )
        _check_combination(request, asked, png)
        opened = [_with_source(entry, request, stack) for entry in entries]
        stages = [suites.stage(entry) for entry in opened]
        suite_name = " + ".join(stage.name for stage in stages)
        hashes = {"model": models.digest(request.model), "data": request.images.digest()}
        if any(other != hashes for other in world.all_gather(hashes)):
            raise InputError(
                "The processes have different models or data. Give all the same, or pass "
                "distributed=False to let each evaluate its own."
            )
        store = None if out is None else Store(Path(out).expanduser())
        if store:
            budgets = [f"{t.norm} {t.eps!r}" for t in (*request.threats, *request.union)]
            more = asked.model_dump(exclude_defaults=True, exclude={"threats"})
            budgets += [key if value is True else f"{key} {value}" for key, value in more.items()]
            identity = {**hashes, "budget": budgets, "suite": suite_name, "seed": options.seed}
            sources = (entry.source.model for entry in opened if isinstance(entry, Transfer))
            identity["source model"] = [models.digest(source) for source in sources]
            # Equal weights can hide different code, so the store also compares a few logits.
            logits = target_model.classify(request.batch(slice(PROBE_IMAGES))[0])[1]
            world.on_leader(lambda: stack.enter_context(store.evaluating(identity, logits)))

        certifier = _certifier(request, target_model) if asked.certify else None
        job = Job(
            target_model, request.threats, request.union, stages, asked, request.target, certifier
        )
        builder = ResultBuilder(request.images, job, request.dtype)
        setup_passes = loaded.spec.passes + target_model.passes
        display = Display(progress and world.is_leader)
        for outcome in outcomes(request, job, options.seed, store, world, display):
            builder.add(outcome)
        builder.findings += [*target_model.findings, *request.findings]
        if request.target is not None:
            builder.findings.append(findings.TARGETED)
        if gradients_were_off:
            builder.findings.append(findings.NO_GRAD)
        if not any(stage.thorough for stage in stages):
            builder.findings.append(findings.weak_suite(suite_name))

        def finish() -> Evaluation:
            result = builder.result(
                target_model.classes,
                suite=suite_name,
                seed=options.seed,
                passes=setup_passes + builder.passes,
                seconds=time.monotonic() - start,
                model=describe_model(loaded) | {"sha256": hashes["model"]},
                arguments=arguments(loaded, data, request, entries, options, asked),
                data=describe_data(request) | {"sha256": hashes["data"]},
            )
            if store:
                return _save(result, store, builder.examples, request, target_model, png)
            return result

        # The examples stay with the leader: they can be far larger than the data.
        shared = world.on_leader(finish)
        return replace(shared, adversarial=builder.examples.tensor()) if world.is_leader else shared


def attack(
    model: nn.Module | ModelName,
    images: Any,
    labels: Any,
    name: str = "pgd",
    *,
    eps: Budget,
    norm: str = "linf",
    target: int | str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    **options: Any,
) -> Tensor:
    """Run one attack, and return its images: floats in [0, 1], channels first, within the budget.

    `target` is a class to aim at. `options` are the attack's own, such as `steps` and `restarts`.
    """
    if target in ("least-likely", "random"):  # these name a class for each image
        options, target = options | {"target": target}, None
    settings = EvaluationOptions(seed=seed, device=device, batch_size=batch_size)
    chosen, data, eps = attacks.named(name, **options), (images, labels), parse_eps(eps)
    asked = VerdictOptions(target=target)
    opened = open_request(
        LoadedModel(model), data, eps, norm, settings, resizes=False, verdict=asked
    )
    with opened as (request, target_model), batch_attack(chosen, request, target_model) as run:
        result_device = images.device if isinstance(images, Tensor) else "cpu"
        shape = (len(request.images), *request.images.shape)
        results = torch.empty(shape, dtype=request.dtype, device=result_device)
        for first in range(0, len(results), target_model.batch_size):
            rows = slice(first, first + target_model.batch_size)
            results[rows] = run(*request.batch(rows))
        return results


@contextmanager
def batch_attack(
    entry: SuiteEntry, request: Request, target_model: TargetModel
) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    """Yield a function that attacks a batch and projects the results into the budget."""
    with ExitStack() as stack:
        run, threat = _with_source(entry, request, stack), request.threats[0]
        assert callable(run)
        if target_model.lacks_gradient and getattr(run, "needs_gradient", True):
            raise InputError(
                "No gradient reaches the model's input, so this attack would do nothing. "
                "Use square, spsa or transfer."
            )
        if request.target is None:
            yield lambda x, labels: threat.around(x).project(run(target_model, x, labels, threat))
        else:
            towards = Towards(target_model, request.target)
            yield lambda x, labels: threat.around(x).project(run(towards, x, 0 * labels, threat))


def _check_combination(request: Request, asked: VerdictOptions, png: bool) -> None:
    if request.union and (png or asked.radius or asked.smoothing):
        raise InputError("png, radius and smoothing are for one threat. Give eps and norm.")
    if asked.smoothing is not None:
        smoothing.check(asked.smoothing, request.threats[0])
    if png:
        check_channels(request.images.shape)
    if asked.corruptions and request.images.shape[0] not in (1, 3):
        raise InputError("corruptions needs grey or colour images, with one channel or three.")


def _certifier(request: Request, target_model: TargetModel) -> Certifier:
    example, _ = request.batch(slice(1))
    certifier = Certifier(target_model.model, example, request.target)
    if target_model.gives_one_probability and not certifier.graph.squashed_by:
        raise InputError("Cannot bound a model that ends in probabilities. Return its logits.")
    return certifier


def _with_source(entry: SuiteEntry, request: Request, stack: ExitStack) -> str | AttackFunction:
    """Load a transfer attack's source model, and examine it in the same way as the target."""
    if not isinstance(entry, Transfer):
        return entry
    probe, _ = request.batch(slice(PROBE_IMAGES))
    model = LoadedModel(entry.source).spec.as_saved(request.images.shape)
    source = stack.enter_context(examined(model, probe, request.threats[0]))
    request.images.check_labels(source.classes, "the source model")
    return entry.but(source=source if request.target is None else Towards(source, request.target))


def _save(
    result: Evaluation,
    store: Store,
    examples: ImageBuffer,
    request: Request,
    target_model: TargetModel,
    png: bool,
) -> Evaluation:
    store.save_examples(examples)
    images, threat = request.images, request.threats[0]
    if png and (spoilt := save_pngs(store.folder, result, examples, images, target_model, threat)):
        result = replace(result, findings=[*result.findings, findings.spoilt_pictures(spoilt)])
    save_verdict(result, store.folder)
    return result
