"""Evaluate a chunk of images at a time, so that memory does not grow with the data."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from unshaken.data import Images
from unshaken.evaluation.suites import Stage
from unshaken.evaluation.target_model import TargetModel
from unshaken.evaluation.verifier import Verifier
from unshaken.parsing import format_eps
from unshaken.progress import Tick, portion
from unshaken.threats import Threat

MAX_VALUES = 2**25

Outcome = dict[str, Any]
"""What one chunk yields: tensors and plain values only, so that it can be stored."""


def chunks(images: Images, most: int = 1000, processes: int = 1) -> list[slice]:
    """Of nearly equal size, so that none is too small to judge the model by or to keep one busy."""
    limit = max(1, min(most, MAX_VALUES // math.prod(images.shape)))
    count = min(len(images), processes * math.ceil(len(images) / limit / processes))
    return [slice(*ends) for ends in pairwise(len(images) * i // count for i in range(count + 1))]


def settle(
    target_model: TargetModel,
    threats: Sequence[Threat],
    stages: Sequence[Stage],
    images: Tensor,
    labels: Tensor,
    tick: Tick,
) -> Outcome:
    """`threats` run from the largest budget down, and the first gives the verdict."""
    verdict = Verifier(target_model, threats[0], images, labels)
    correct = verdict.surviving.clone()
    _run(verdict, stages, portion(tick, 0, len(threats)))
    costs, findings = [asdict(cost) for cost in verdict.stages], list(verdict.findings)

    # What survives a budget survives any smaller one, so only the fallen are attacked again.
    survivors = [int(verdict.surviving.sum())]
    fallen = (correct & ~verdict.surviving).nonzero().squeeze(1)
    examples = verdict.examples[fallen]
    for done, threat in enumerate(threats[1:], 1):
        if len(fallen):
            smaller = Verifier(target_model, threat, images[fallen], labels[fallen], audited=True)
            with smaller.stage("shrunken examples"):
                inside = threat.around(smaller.images).project(examples)
                smaller.submit(torch.arange(len(fallen), device=fallen.device), inside)
            _run(smaller, stages, portion(tick, done, len(threats)))
            costs.append(_total(smaller, f"curve at {format_eps(threat.eps)}"))
            findings += smaller.findings
            fallen, examples = fallen[~smaller.surviving], smaller.examples[~smaller.surviving]
        survivors.append(int(correct.sum()) - len(fallen))

    per_image = {
        "predictions": verdict.clean_predictions,
        "adversarial_predictions": verdict.predictions,
        "robust": verdict.surviving,
        "margin": verdict.margins,
        "broken_in": verdict.broken_in,
        "examples": verdict.examples,
    }
    on_host = {key: value.cpu() for key, value in per_image.items()}
    return on_host | {"stages": costs, "survivors": survivors, "findings": findings}


def _run(verifier: Verifier, stages: Sequence[Stage], tick: Tick) -> None:
    for done, stage in enumerate(stages):
        if verifier.threat.eps and verifier.surviving.any():
            stage.run(verifier, portion(tick, done, len(stages)))


def _total(verifier: Verifier, name: str) -> dict[str, Any]:
    sums = {
        key: sum(getattr(cost, key) for cost in verifier.stages)
        for key in ("broken", "passes", "seconds")
    }
    return {"name": name, "attacked": len(verifier.labels), **sums}
