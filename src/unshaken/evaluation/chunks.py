"""Evaluate a chunk of images at a time, so that memory does not grow with the data."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from unshaken.data import Images
from unshaken.evaluation.plain_pgd import count_missed_by_pgd
from unshaken.evaluation.radius import Radii
from unshaken.evaluation.suites import Stage
from unshaken.evaluation.target_model import TargetModel
from unshaken.evaluation.verifier import Verifier
from unshaken.parsing import format_eps
from unshaken.progress import Tick, portion
from unshaken.threats import Threat

MAX_VALUES = 2**25

ChunkResult = dict[str, Any]
"""The result of one chunk. It holds only tensors and plain values, so that it can be stored."""


def chunks(images: Images, most: int = 1000, processes: int = 1) -> list[slice]:
    """Split the images evenly, so that no chunk is too small to judge the model by."""
    limit = max(1, min(most, MAX_VALUES // math.prod(images.shape)))
    count = min(len(images), processes * math.ceil(len(images) / limit / processes))
    return [slice(*ends) for ends in pairwise(len(images) * i // count for i in range(count + 1))]


def evaluate_chunk(
    target_model: TargetModel,
    threats: Sequence[Threat],
    stages: Sequence[Stage],
    images: Tensor,
    labels: Tensor,
    radius: bool,
    tick: Tick,
) -> ChunkResult:
    """Attack one chunk at each threat, from the largest budget, which gives the verdict, down."""
    parts = len(threats) + radius
    largest = Verifier(target_model, threats[0], images, labels)
    _run_stages(largest, stages, portion(tick, 0, parts))
    missed_by_pgd = count_missed_by_pgd(largest)
    radii, findings = Radii(largest) if radius else None, list(largest.findings)

    # An image that survives a budget survives any smaller one, so only broken ones are retried.
    correct = int((largest.clean_predictions == labels).sum())
    survivors, curve_costs = [int(largest.surviving.sum())], []
    last, rows = largest, torch.arange(len(labels), device=labels.device)
    for done, threat in enumerate(threats[1:], 1):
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

    per_image = {
        "predictions": largest.clean_predictions,
        "adversarial_predictions": largest.predictions,
        "robust": largest.surviving,
        "margin": largest.margins,
        "broken_in": largest.broken_in,
        "examples": largest.examples,
    }
    per_image |= {"radius": radii.values} if radii else {}
    return {key: value.cpu() for key, value in per_image.items()} | {
        "stages": [*map(asdict, largest.stages), *curve_costs],
        "survivors": survivors,
        "missed_by_pgd": missed_by_pgd,
        "findings": findings,
    }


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
