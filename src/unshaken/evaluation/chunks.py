"""Evaluate a chunk of images at a time, so that memory does not grow with the data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from unshaken.certification.certifier import Certifier
from unshaken.certification.smoothing import smoothed
from unshaken.config import VerdictOptions
from unshaken.data import Images
from unshaken.evaluation import corruptions
from unshaken.evaluation.plain_pgd import count_missed_by_pgd
from unshaken.evaluation.proofs import Proofs
from unshaken.evaluation.radius import Radii
from unshaken.evaluation.suites import Stage
from unshaken.evaluation.target_model import TargetModel
from unshaken.evaluation.targeting import Towards
from unshaken.evaluation.verifier import Verifier
from unshaken.parsing import format_eps
from unshaken.progress import Tick, portion
from unshaken.threats import Threat

MAX_VALUES = 2**25

ChunkResult = dict[str, Any]
"""The result of one chunk. It holds only tensors and plain values, so that it can be stored."""


@dataclass(frozen=True)
class Job:
    """What is done with every chunk."""

    model: TargetModel
    budgets: Sequence[Threat]
    """Of one norm, from the largest down."""
    union: Sequence[Threat]
    """Any further threats that an image must survive."""
    stages: Sequence[Stage]
    options: VerdictOptions
    target: int | None = None
    certifier: Certifier | None = None


def chunks(images: Images, most: int = 1000, processes: int = 1) -> list[slice]:
    """Split the images evenly, so that no chunk is too small to judge the model by."""
    limit = max(1, min(most, MAX_VALUES // math.prod(images.shape)))
    count = min(len(images), processes * math.ceil(len(images) / limit / processes))
    return [slice(*ends) for ends in pairwise(len(images) * i // count for i in range(count + 1))]


def evaluate_chunk(job: Job, images: Tensor, labels: Tensor, tick: Tick) -> ChunkResult:
    threats, options = [job.budgets, *([each] for each in job.union)], job.options
    outcomes = [
        _under_one_norm(job, budgets, images, labels, portion(tick, done, len(threats)))
        for done, budgets in enumerate(threats)
    ]
    outcome = _joined(outcomes, [each[0] for each in threats]) if job.union else outcomes[0]
    if options.corruptions:
        outcome |= corruptions.tally(job.model, images, labels)
    if options.smoothing:
        size, passes = job.model.batch_size, job.model.passes
        found = smoothed(
            lambda x: job.model.classify(x)[0], images, options.smoothing, threats[0][0].eps, size
        )
        outcome |= {"smoothed_predictions": found.predictions, "smoothed_radius": found.radius}
        outcome["samples"] = torch.tensor(job.model.passes - passes)
    return outcome


def _under_one_norm(
    job: Job, threats: Sequence[Threat], images: Tensor, labels: Tensor, tick: Tick
) -> ChunkResult:
    """Attack at each budget, from the largest, which gives the verdict, down."""
    stages, parts = job.stages, len(threats) + job.options.radius + bool(job.certifier)
    largest, predictions = _verifier(job, threats[0], images, labels)
    if proofs := job.certifier and Proofs(job.certifier, largest, labels):
        proofs.before_attacks()
    _run_stages(largest, stages, portion(tick, 0, parts))
    if proofs:
        proofs.after_attacks(portion(tick, 1, parts))
    missed_by_pgd = count_missed_by_pgd(largest)
    radii, findings = Radii(largest) if job.options.radius else None, list(largest.findings)

    # An image that survives a budget survives any smaller one, so only broken ones are retried.
    correct = int((predictions == labels).sum())
    survivors, curve_costs = [int(largest.surviving.sum())], []
    last, rows = largest, torch.arange(len(labels), device=labels.device)
    for done, threat in enumerate(threats[1:], 1 + bool(proofs)):
        if len(broken := last.attacked_successfully):
            last, rows = last.at_smaller_budget(threat.eps, broken, last), rows[broken]
            _run_stages(last, stages, portion(tick, done, parts))
            curve_costs.append(_total_cost(last, f"curve at {format_eps(threat.eps)}"))
            findings += last.findings
            if radii:
                radii.adopt(rows, last)
        survivors.append(correct - len(last.attacked_successfully))
    if radii:
        radii.minimise(lambda verifier: _run_stages(verifier, stages, lambda _: None))
        tick(1)

    attacked = largest.predictions
    if job.target is not None:
        attacked = predictions.index_fill(0, largest.attacked_successfully, job.target)
    per_image = {
        "predictions": predictions,
        "adversarial_predictions": attacked,
        "robust": largest.surviving,
        "margin": largest.margins,
        "broken_in": largest.broken_in,
        "examples": largest.examples,
    }
    per_image |= {"radius": radii.values} if radii else {}
    per_image |= {"certified": proofs.certified} if proofs else {}
    return {key: value.cpu() for key, value in per_image.items()} | {
        "stages": [*map(asdict, largest.stages), *curve_costs],
        "survivors": survivors,
        "missed_by_pgd": missed_by_pgd,
        "findings": findings,
    }


def _verifier(job: Job, threat: Threat, images: Tensor, labels: Tensor) -> tuple[Verifier, Tensor]:
    """Also return the model's own predictions, which a targeted verifier does not keep."""
    if job.target is None:
        verifier = Verifier(job.model, threat, images, labels)
        return verifier, verifier.clean_predictions
    (predictions, logits), towards = job.model.classify(images), Towards(job.model, job.target)
    clean = (predictions != labels).long(), towards.pair(logits)
    verifier = Verifier(cast(TargetModel, towards), threat, images, torch.zeros_like(labels), clean)
    verifier.stages[0].passes += len(images)
    return verifier, predictions


def _joined(outcomes: list[ChunkResult], threats: Sequence[Threat]) -> ChunkResult:
    """An image must survive every threat. Its example is that of the first one to break it."""
    joined: ChunkResult = outcomes[0] | {"stages": [], "findings": []}
    joined["missed_by_pgd"] = max(outcome["missed_by_pgd"] for outcome in outcomes)
    for key in outcomes[0].keys() & {"robust", "certified"}:
        every = torch.stack([outcome[key] for outcome in outcomes])
        joined |= {key: every.all(0), f"{key}_by_threat": every.sum(1)}
    joined["margin"] = torch.stack([outcome["margin"] for outcome in outcomes]).amin(0)
    joined["survivors"] = [int(joined["robust"].sum())]
    for threat, outcome in zip(threats, outcomes, strict=True):
        newly = (joined["broken_in"] < 0) & ~outcome["robust"]
        joined["broken_in"][newly] = outcome["broken_in"][newly] + len(joined["stages"])
        for key in "examples", "adversarial_predictions":
            joined[key][newly] = outcome[key][newly]
        joined["stages"] += [
            stage | {"name": f"{threat}: {stage['name']}" if at or joined["stages"] else "clean"}
            for at, stage in enumerate(outcome["stages"])
        ]
        joined["findings"] += outcome["findings"]
    return joined


def _run_stages(verifier: Verifier, stages: Sequence[Stage], tick: Tick) -> None:
    for done, stage in enumerate(stages):
        if verifier.threat.eps and verifier.surviving.any():
            stage.run(verifier, portion(tick, done, len(stages)))


def _total_cost(verifier: Verifier, name: str) -> dict[str, Any]:
    sums = {
        key: sum(getattr(cost, key) for cost in verifier.stages)
        for key in ("broken", "passes", "seconds")
    }
    return {"name": name, "attacked": len(verifier.labels), **sums}
