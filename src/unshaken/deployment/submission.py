"""Write what a submission to the RobustBench leaderboard needs."""

import io
import json
import logging
import re
import runpy
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.config import EvaluationOptions, ModelOptions, SubmissionOptions
from unshaken.deployment.definition import definition
from unshaken.deployment.exporting import compare, probe_images, public_name
from unshaken.errors import InputError, require
from unshaken.evaluation.api import Budget, evaluate
from unshaken.evaluation.request import Request, open_request
from unshaken.evaluation.result import Evaluation
from unshaken.parsing import format_eps
from unshaken.progress import Display
from unshaken.runs import files
from unshaken.runs.loaded_model import AnyModel, LoadedModel
from unshaken.runtime import duplicate, isolated
from unshaken.runtime.precision import full_precision
from unshaken.settings import with_keywords
from unshaken.threats import Threat

SOURCE, WEIGHTS, LOG, PROGRESS = "model.py", "model.pt", "autoattack.log", ".autoattack"
SHAPE, TEST_IMAGES, CHUNK = (3, 32, 32), 10_000, 1000
CLASSES = {"cifar10": 10, "cifar100": 100}
LEADERBOARDS = {
    "cifar10": (Threat(8 / 255, "linf"), Threat(0.5, "l2")),
    "cifar100": (Threat(8 / 255, "linf"),),
}


@with_keywords(SubmissionOptions, ModelOptions)
def robustbench(
    model: AnyModel,
    out: str | PathLike[str],
    data: Any = None,
    *,
    eps: Budget | None = None,
    norm: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Write a model's definition, weights, AutoAttack log and entry to `out`, and return the entry.

    AutoAttack runs on the model as those files define it. An interrupted call continues.
    """
    require("pyautoattack", "autoattack")
    loaded, folder = LoadedModel.of(model, settings), Path(out).expanduser()
    stated = SubmissionOptions(**SubmissionOptions.take(settings))
    chosen = stated.model_dump(include={"first", "device", "batch_size"})
    if stated.additional_data is None and not loaded.run:
        raise InputError("Say whether the model has seen other data: give additional_data.")
    with open_request(loaded, data, eps, norm, EvaluationOptions(**chosen)) as (request, target):
        dataset, batch_size = _leaderboard(request, target.classes, stated), target.batch_size
        network = duplicate(request.model).to("cpu", torch.float32).eval()
    with files.claimed(folder, lambda held: None if PROGRESS in held else files.NOT_EMPTY):
        ours = evaluate(loaded, data, eps=eps, norm=norm, progress=progress, **chosen)
        _check(ours)
        (folder / PROGRESS).mkdir(exist_ok=True)
        written = _write_model(network, folder).to(request.device)
        Display(progress).say(f"Running AutoAttack. Its progress is in {folder / LOG}.")
        theirs = _autoattack(written, request, ours, folder, batch_size)
        entry = _entry(loaded, stated, dataset, ours, theirs)
        path = Path("model_info", dataset, ours.norm.capitalize(), f"{stated.name}.json")
        (folder / path.parent).mkdir(parents=True, exist_ok=True)
        files.write(folder / path, json.dumps(entry, indent=2) + "\n")
        shutil.rmtree(folder / PROGRESS)
    for finding in ours.findings:
        Display(progress).say(f"! {finding}")
    return entry


def _leaderboard(request: Request, classes: int, stated: SubmissionOptions) -> str:
    """Return the data set's name, or refuse what no leaderboard takes."""
    name = (request.source.name or "").lower()
    named = re.match(r"cifar(100?):", name) or re.search("cifar.?(100?)", Path(name).name)
    if not (dataset := stated.dataset or (named and f"cifar{named[1]}")):
        raise InputError("Say which data this is: give dataset, as cifar10 or cifar100.")
    if tuple(request.images.shape) != SHAPE or classes != CLASSES[dataset]:
        raise InputError(
            f"For {dataset}, the model must take colour images of 32 x 32 pixels as they are, and "
            f"have {CLASSES[dataset]} classes."
        )
    if request.union or request.threats[0] not in LEADERBOARDS[dataset]:
        threats = " and ".join(map(str, LEADERBOARDS[dataset]))
        raise InputError(f"RobustBench ranks {dataset} under {threats} only. Give eps and norm.")
    return dataset


def _check(ours: Evaluation) -> None:
    for finding in ours.findings:
        if finding.kind.voids or finding.code == "random-model":
            raise InputError(f"This model's figures cannot be submitted. {finding}")


def _write_model(network: nn.Module, folder: Path) -> nn.Module:
    """Return the model that the written files define, once it is known to equal `network`."""
    source, state = definition(network, torch.zeros(2, *SHAPE), WEIGHTS)
    torch.save(state, content := io.BytesIO())
    files.write(folder / SOURCE, source)
    files.write(folder / WEIGHTS, content.getvalue())
    written = runpy.run_path(str(folder / SOURCE))["Model"]().eval().requires_grad_(False)
    written.load_state_dict(torch.load(folder / WEIGHTS))
    compare(network, written, probe_images(SHAPE))
    return written


def _autoattack(
    model: nn.Module, request: Request, ours: Evaluation, folder: Path, batch_size: int
) -> Tensor:
    """Return which images survive the standard version. Each chunk's answer is kept."""
    from pyautoattack import AutoAttack

    job = folder / PROGRESS / f"{ours.model['sha256'][:16]}-{ours.data['sha256'][:16]}-{ours.norm}"
    if not job.exists():
        (folder / LOG).unlink(missing_ok=True)  # it is of another model
        job.mkdir()
    attack = AutoAttack(
        model, norm=ours.norm.capitalize(), eps=ours.eps, seed=0, device=request.device
    )
    survivors = []
    with isolated(0, request.device), full_precision(), _logged(attack.logger, folder / LOG):
        for first in range(0, ours.count, CHUNK):
            if not (path := job / str(first)).exists():
                images, labels = request.batch(slice(first, first + CHUNK))
                attack.logger.info(f"images {first + 1} to {first + len(labels)} of {ours.count}")
                _, answers = attack.run_standard_evaluation(
                    images.float(), labels, batch_size=batch_size
                )
                files.write_tree(path, {"robust": answers == labels})
            survivors.append(files.read_tree(path)["robust"])
        robust = torch.cat(survivors)
        attack.logger.info(f"robust accuracy on all images: {robust.double().mean():.2%}")
    return robust


@contextmanager
def _logged(logger: logging.Logger, path: Path) -> Iterator[None]:
    handler, level = logging.FileHandler(path, encoding="utf-8"), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        handler.close()


def _entry(
    loaded: LoadedModel, stated: SubmissionOptions, dataset: str, ours: Evaluation, theirs: Tensor
) -> dict[str, Any]:
    config, additional = loaded.run and loaded.run.config(), stated.additional_data
    if additional is None and config:
        additional = bool(config.extra or config.teacher or config.fine_tune)
    entry = {
        **{"link": stated.link, "name": stated.title, "authors": stated.authors},
        **{"additional_data": additional, "number_forward_passes": 1, "dataset": dataset},
        "venue": stated.venue,
        "architecture": stated.architecture or public_name(loaded) or "",
        "eps": format_eps(ours.eps),
        "clean_acc": f"{100 * ours.clean_accuracy:.2f}",
        "reported": f"{100 * (ours.robust & theirs).double().mean():.2f}",
        "autoattack_acc": f"{100 * theirs.double().mean():.2f}",
    }
    partial = {"footnote": f"Evaluated on {ours.count:,} test images only."}
    return entry | (partial if ours.count < TEST_IMAGES else {})
