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
    tick: Tick,
) -> ChunkResult:
    """Attack one chunk at each threat, from the largest budget, which gives the verdict, down."""
    largest = Verifier(target_model, threats[0], images, labels)
    correct = largest.surviving.clone()
    _run_stages(largest, stages, portion(tick, 0, len(threats)))
    costs, findings = [asdict(cost) for cost in largest.stages], list(largest.findings)

    # An image that survives a budget survives any smaller one, so only broken ones are retried.
    survivors = [int(largest.surviving.sum())]
    broken = (correct & ~largest.surviving).nonzero().squeeze(1)
    examples = largest.examples[broken]
    for done, threat in enumerate(threats[1:], 1):
        if len(broken):
            smaller = Verifier(
                target_model, threat, images[broken], labels[broken], searched_before=True
            )
            with smaller.stage("shrunken examples"):
                inside = threat.around(smaller.images).project(examples)
                smaller.submit(torch.arange(len(broken), device=broken.device), inside)
            _run_stages(smaller, stages, portion(tick, done, len(threats)))
            costs.append(_total_cost(smaller, f"curve at {format_eps(threat.eps)}"))
            findings += smaller.findings
            broken, examples = broken[~smaller.surviving], smaller.examples[~smaller.surviving]
        survivors.append(int(correct.sum()) - len(broken))

    per_image = {
        "predictions": largest.clean_predictions,
        "adversarial_predictions": largest.predictions,
        "robust": largest.surviving,
        "margin": largest.margins,
        "broken_in": largest.broken_in,
        "examples": largest.examples,
    }
    on_host = {key: value.cpu() for key, value in per_image.items()}
    return on_host | {"stages": costs, "survivors": survivors, "findings": findings}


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
