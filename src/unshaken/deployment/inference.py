"""Classify picture files, and write adversarial versions of them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unshaken import models
from unshaken.attacks import AttackFunction, Pgd
from unshaken.certification.smoothing import ABSTAINS, smoothed
from unshaken.config import (
    AttackOptions,
    EvaluationOptions,
    InputOptions,
    ModelOptions,
    ResizeOptions,
)
from unshaken.data import Images, Resize, Source, as_floats, read_files
from unshaken.data.folders import ATTEMPTS, pictures_in
from unshaken.data.images import block_size
from unshaken.data.picture_files import Pictures, usual_resize
from unshaken.distributed import SINGLE_PROCESS
from unshaken.errors import InputError
from unshaken.evaluation import png, suites
from unshaken.evaluation.api import Budget, batch_attack
from unshaken.evaluation.logit_reader import LogitReader
from unshaken.evaluation.repairs import Repair, RepairingMode
from unshaken.evaluation.request import open_request
from unshaken.parsing import parse_eps
from unshaken.progress import Display
from unshaken.runs import files
from unshaken.runs.loaded_model import AnyModel, LoadedModel
from unshaken.runtime import duplicate, isolated, pick_device
from unshaken.runtime.hardware import at_least_two
from unshaken.runtime.outputs import logits_in
from unshaken.settings import with_keywords

Files = str | PathLike[str] | Sequence[str | PathLike[str]]
# This attack ends well past the decision boundary, so its examples survive rounding to 8 bits.
DEFAULT_ATTACK = Pgd(steps=50, loss="margin", blur=1)


@dataclass(frozen=True)
class Prediction:
    """The model's class for one picture file, and the probability that it gives that class."""

    file: str
    label: int
    name: str
    probability: float


@dataclass(frozen=True)
class Attempt:
    """The result of attacking one picture. `before` and `after` are the predicted class names."""

    file: str
    written: str
    before: str
    after: str
    fools_model: bool


@with_keywords(InputOptions, ModelOptions)
def predict(
    model: AnyModel,
    images: Files,
    *,
    smoothing: Budget | None = None,
    progress: bool = True,
    **settings: Any,
) -> list[Prediction]:
    """Classify each picture file, and each picture in any folder that is given.

    With `smoothing`, the smoothed classifier with that deviation of noise answers, or abstains.
    """
    classify = _classify if smoothing is None else partial(_vote, parse_eps(smoothing))
    loaded, options = LoadedModel.of(model, settings), InputOptions(**InputOptions.take(settings))
    device, paths = pick_device(options.device), _listed(images)
    with isolated(0, device), torch.no_grad():
        source = _source(paths, torch.zeros(len(paths), dtype=torch.long))
        stated = ResizeOptions.of(options)
        source = loaded.preprocessing.applied_to(source, stated, loaded.spec.channels)
        resized = read_files(source.testing(), Display(progress), SINGLE_PROCESS)
        network = duplicate(loaded.spec.as_saved(resized.shape)).to(device, torch.float32).eval()
        classes = models.count_classes(network, as_floats(resized.read(slice(1))).to(device))
        predictions = [classify(network, as_floats(block).to(device)) for block in resized.blocks()]
    for finding in loaded.spec.findings:
        Display(progress).say(f"! {finding}")
    names = loaded.preprocessing_with(classes).class_names or ()
    probabilities, labels = (torch.cat(parts).tolist() for parts in zip(*predictions, strict=True))
    rows = zip(paths, labels, probabilities, strict=True)
    return [Prediction(path, label, _name(names, label), chance) for path, label, chance in rows]


@with_keywords(AttackOptions, ModelOptions)
def attack_pictures(
    model: AnyModel,
    images: Files,
    out: str | PathLike[str],
    *,
    eps: Budget | None = None,
    norm: str | None = None,
    attack: str | AttackFunction = DEFAULT_ATTACK,
    progress: bool = True,
    **settings: Any,
) -> list[Attempt]:
    """Write, for each picture, a PNG within the budget that tries to change the model's answer.

    Each PNG has the model's input size, and is classified again as it was written. The name of one
    that does not fool the model ends in -failed. To measure robustness, use `evaluate`.
    """
    loaded, folder = LoadedModel.of(model, settings), Path(out).expanduser()
    if isinstance(attack, str) and attack in suites.SUITES:
        raise InputError(f"{attack} is a suite. Name one attack, or use eval with --png.")
    (entry,) = suites.entries(attack)
    options = EvaluationOptions(**AttackOptions.take(dict(settings)))
    predictions = predict(loaded, images, progress=progress, **InputOptions.take(settings))
    paths = [prediction.file for prediction in predictions]
    source = _source(paths, torch.tensor([prediction.label for prediction in predictions]))
    attempts, stems = [], list(_distinct_stems(paths))
    opened = open_request(loaded, source, eps, norm, options, progress=progress)
    with (
        opened as (request, target_model),
        batch_attack(entry, request, target_model) as run,
        files.claimed(folder, lambda _: files.NOT_EMPTY),
        Display(progress).task("Attacking") as advance,
    ):
        columns = [field.name for field in fields(Attempt)]
        files.write_csv(folder / ATTEMPTS, [], columns)  # from now on, the folder is not data
        threat, names = request.threats[0], request.images.class_names or ()
        for start in range(0, len(paths), target_model.batch_size):
            clean, labels = request.batch(slice(start, start + target_model.batch_size))
            rounded = png.to_bytes(run(clean, labels), clean, threat)
            after = target_model.classify(as_floats(rounded, clean.dtype))[0].tolist()
            for row, (pixels, label) in enumerate(zip(rounded, after, strict=True), start):
                fools = label != predictions[row].label
                file = folder / f"{stems[row]}{'' if fools else '-failed'}.png"
                files.write(file, png.encode_png(pixels))
                before, now = predictions[row].name, _name(names, label)
                attempts.append(Attempt(paths[row], str(file), before, now, fools))
            advance(len(attempts) / len(paths))
        files.write_csv(folder / ATTEMPTS, [asdict(attempt) for attempt in attempts], columns)
    return attempts


def _listed(images: Files) -> list[str]:
    paths: list[str] = []
    for given in images if isinstance(images, list | tuple) else [images]:
        if not isinstance(given, str | PathLike):
            raise InputError(f"images must be files or folders, not {type(given).__name__}.")
        path = Path(given).expanduser()
        paths += pictures_in(str(path)) if path.is_dir() else [str(path)]
    if not paths:
        raise InputError("There are no pictures there. Name picture files, or folders of them.")
    return paths


def _source(paths: list[str], labels: Tensor) -> Source:
    def read(resize: Resize | None) -> Images:
        assert resize is not None  # picture files are always resized
        return Images(Pictures(paths, resize), labels)

    return Source({"all": read}, own_resize=partial(usual_resize, paths))


def _classify(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top probabilities and classes, whether the model gives logits or probabilities."""
    doubled = at_least_two(images).contiguous()
    with RepairingMode(Repair.NONE, doubled) as watched:
        output = logits_in(model(doubled))
    reader = LogitReader.of(output, watched.seen, len(doubled))
    logits = reader.logits(output, watched.seen, len(doubled))
    if logits.isnan().any():
        raise InputError("The model's output is NaN. Check its weights.")
    return logits.softmax(1).amax(1)[: len(images)], logits.argmax(1)[: len(images)]


def _vote(sigma: float, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the smoothed classifier's shares of the votes, and its classes."""
    size = block_size(tuple(images.shape[1:])) // 8 + 2
    found = smoothed(lambda noisy: _classify(model, noisy)[1], images, sigma, 0.0, size)
    return found.share, found.predictions


def _name(names: Sequence[str], label: int) -> str:
    if label == ABSTAINS:
        return "(abstains)"
    return names[label] if label < len(names) else str(label)


def _distinct_stems(paths: Sequence[str]) -> Iterator[str]:
    """Yield a unique file stem for each path, since pictures in different folders may share one."""
    taken: dict[str, int] = {}
    for path in paths:
        stem = first = Path(path).stem[:100]
        while (key := stem.casefold().removesuffix("-failed")) in taken:
            taken[base := first.casefold().removesuffix("-failed")] += 1
            stem = f"{first}-{taken[base]}"
        taken[key] = 1
        yield stem
