"""Assemble an evaluation's result from those of its chunks."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch
from torch import Tensor

from unshaken.certification import smoothing
from unshaken.data import Images, as_floats
from unshaken.data.image_buffer import ImageBuffer
from unshaken.evaluation import corruptions, findings
from unshaken.evaluation.chunks import ChunkResult, Job
from unshaken.evaluation.plain_pgd import misleads
from unshaken.evaluation.result import CURVE_POINTS, Evaluation
from unshaken.findings import Finding
from unshaken.runs.folder import versions
from unshaken.statistics import agreement_by_chance, nearly_one_class, wilson_interval

GALLERY_SIZE = 8
OPTIONAL = ("radius", "certified", "smoothed_predictions", "smoothed_radius")
PER_IMAGE = ("predictions", "adversarial_predictions", "robust", "margin", *OPTIONAL)
SUMMED = ("robust_by_threat", "certified_by_threat", "samples", *corruptions.TALLIES)


class ResultBuilder:
    """Combines the chunks' results into an `Evaluation`. The examples go to an `ImageBuffer`."""

    def __init__(self, images: Images, job: Job, dtype: torch.dtype) -> None:
        self.images, self.job, self.threats = images, job, job.budgets
        self._sums: dict[str, Tensor] = {}
        self.examples = ImageBuffer(images.shape, dtype)
        self.findings: list[Finding] = []
        self._per_image: dict[str, list[Tensor]] = defaultdict(list)
        self._gallery: dict[str, list[Tensor]] = defaultdict(list)
        self._broken_by: list[str | None] = []
        self._stages: dict[str, dict[str, Any]] = {}
        self._survivors = torch.zeros(len(self.threats), dtype=torch.long)
        self._missed_by_pgd = 0

    def add(self, outcome: ChunkResult) -> None:
        shown = torch.tensor([*self._for_the_gallery(outcome)], dtype=torch.long)
        index, examples = shown + len(self.examples), outcome["examples"][shown]
        clean = as_floats(self.images.read(index), examples.dtype) if len(index) else examples
        for key, part in ("index", index), ("clean", clean.cpu()), ("adversarial", examples):
            self._gallery[key].append(part)
        self.examples.append(outcome["examples"])
        for key in outcome.keys() & PER_IMAGE:
            self._per_image[key].append(outcome[key])
        for key in outcome.keys() & SUMMED:
            self._sums[key] = outcome[key] + self._sums.get(key, 0)
        names = [*(stage["name"] for stage in outcome["stages"]), None]
        self._broken_by += [names[position] for position in outcome["broken_in"].tolist()]
        for stage in outcome["stages"]:
            total = self._stages.get(stage["name"], defaultdict(int))
            sums = {key: total[key] + value for key, value in stage.items() if key != "name"}
            self._stages[stage["name"]] = stage | sums
        self._survivors += torch.tensor(outcome["survivors"])
        self._missed_by_pgd += outcome["missed_by_pgd"]
        self.findings += outcome["findings"]

    def _for_the_gallery(self, outcome: ChunkResult) -> Iterator[int]:
        """Pick a broken image from each eighth of the data, which may be sorted by class."""
        shown = sum(map(len, self._gallery["index"]))
        for row in (outcome["broken_in"] > 0).nonzero().squeeze(1).tolist():
            if shown <= (len(self.examples) + row) * GALLERY_SIZE // len(self.images):
                shown += 1
                yield row

    @property
    def passes(self) -> int:
        attacks = sum(stage["passes"] for stage in self._stages.values())
        return attacks + int(self._sums.get("samples", 0))

    def result(self, classes: int, **rest: Any) -> Evaluation:
        per_image: dict[str, Any] = dict.fromkeys(OPTIONAL) | {
            key: torch.cat(parts) for key, parts in self._per_image.items()
        }
        labels, robust, count = self.images.labels, per_image["robust"], len(self.images)
        correct = per_image["predictions"] == labels
        found = self.findings + _prediction_findings(per_image["predictions"], labels, classes)
        if misleads(self._missed_by_pgd, count):
            found.insert(0, findings.misleading_gradients(self._missed_by_pgd, count))
        proven = per_image["certified"]
        rest |= dict.fromkeys(("corruptions", "calibration_error"))
        rest |= corruptions.summary(self._sums, count) if self.job.options.corruptions else {}
        return Evaluation(
            clean_accuracy=int(correct.sum()) / count,
            robust_accuracy=int(robust.sum()) / count,
            interval=wilson_interval(int(robust.sum()), count),
            majority_baseline=int(labels.bincount().max()) / count,
            findings=list(dict.fromkeys(found)),
            versions=versions(),
            date=datetime.now(UTC).date().isoformat(),
            eps=self.threats[0].eps,
            norm=self.threats[0].norm,
            certified_accuracy=None if proven is None else int(proven.sum()) / count,
            threats=self._by_threat(robust, proven),
            target=self.job.target,
            smoothed=self._smoothed(per_image),
            count=count,
            curve=self._curve(per_image["radius"]),
            stages=list(self._stages.values()),
            per_class=_per_class(labels, correct, robust, self.images.class_names),
            labels=labels,
            broken_by=self._broken_by,
            adversarial=self.examples[:0],
            gallery={key: torch.cat(parts) for key, parts in self._gallery.items()},
            **(rest | per_image),
        )

    def _by_threat(self, robust: Tensor, certified: Tensor | None) -> list[dict[str, Any]]:
        def shares(key: str, alone: Tensor | None) -> list[Any]:
            if alone is None:
                return [None] * len(threats)
            counts = self._sums.get(f"{key}_by_threat", alone.sum()[None])
            return [count / len(self.images) for count in counts.tolist()]

        threats = [self.threats[0], *self.job.union]
        rows = zip(threats, shares("robust", robust), shares("certified", certified), strict=True)
        return [
            {**asdict(threat), "robust_accuracy": upper, "certified_accuracy": lower}
            for threat, upper, lower in rows
        ]

    def _smoothed(self, per_image: dict[str, Any]) -> dict[str, float] | None:
        if not (sigma := self.job.options.smoothing):
            return None
        predictions, count = per_image["smoothed_predictions"], len(self.images)
        right, wide = predictions == self.images.labels, per_image["smoothed_radius"]
        return {
            "sigma": sigma,
            "confidence": 1 - smoothing.RISK,
            "clean_accuracy": int(right.sum()) / count,
            "certified_accuracy": int((right & (wide > self.threats[0].eps)).sum()) / count,
            "abstained": int((predictions == smoothing.ABSTAINS).sum()) / count,
            "samples": int(self._sums["samples"]) / count,
        }

    def _curve(self, radius: Tensor | None) -> list[dict[str, float]]:
        budgets, survivors = [threat.eps for threat in self.threats], self._survivors.tolist()
        if radius is not None:
            if len(budgets) == 1 and budgets[0]:
                budgets = [budgets[0] * n / CURVE_POINTS for n in range(CURVE_POINTS, 0, -1)]
            survivors = [int((radius > eps).sum()) for eps in budgets]
        points = zip(budgets[::-1], survivors[::-1], strict=True)
        return [{"eps": eps, "robust_accuracy": kept / len(self.images)} for eps, kept in points]


def _prediction_findings(predictions: Tensor, labels: Tensor, classes: int) -> list[Finding]:
    found = [findings.NAN_OUTPUT] if (predictions < 0).any() else []
    correct, count = int((predictions == labels).sum()), len(labels)
    low, high = wilson_interval(correct, count)
    chance = max(1 / classes, agreement_by_chance(predictions + 1, labels + 1))
    if count >= 8 and nearly_one_class(predictions + 1, labels):
        found.append(findings.CONSTANT)
    # A small sample can score at chance by luck, so the interval must also exclude a good model.
    elif count >= 8 and low <= chance and high < (1 + chance) / 2:
        found.append(findings.AT_CHANCE)
    return found


def _per_class(
    labels: Tensor, correct: Tensor, robust: Tensor, names: tuple[str, ...] | None
) -> list[dict[str, Any]]:
    counts, clean, kept = (
        labels.bincount(weights).tolist() for weights in (None, correct.double(), robust.double())
    )
    return [
        {
            "label": label,
            "name": names[label] if names and label < len(names) else str(label),
            "count": count,
            "clean_accuracy": clean[label] / count,
            "robust_accuracy": kept[label] / count,
        }
        for label, count in enumerate(counts)
        if count
    ]
