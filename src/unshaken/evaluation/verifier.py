"""One batch of images against one budget. The only place where an image is declared broken."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import AttackFunction
from unshaken.errors import InputError
from unshaken.evaluation import findings
from unshaken.evaluation.target_model import TargetModel
from unshaken.findings import Finding
from unshaken.progress import Tick
from unshaken.threats import Threat

ROUNDING = 1e-5  # an attack that needs pulling back further than this has broken the rules


@dataclass
class StageCost:
    name: str
    attacked: int = 0
    broken: int = 0
    passes: int = 0
    seconds: float = 0.0


class Verifier:
    def __init__(
        self,
        target_model: TargetModel,
        threat: Threat,
        images: Tensor,
        labels: Tensor,
        audited: bool = False,
    ) -> None:
        self.audited = audited
        """The model has just been searched in full, at a larger budget."""
        self.target_model, self.threat = target_model, threat
        self.images, self.labels = images, labels
        self.stages: list[StageCost] = []
        self.findings: list[Finding] = []
        self.surviving = torch.ones_like(labels, dtype=torch.bool)
        self.broken_in = torch.full_like(labels, -1)
        """Per image, the position in `stages` of the stage that broke it."""
        self.examples = images.clone()
        """Per image, the verified example, or else the image itself."""
        with self.stage("clean"):
            self.clean_predictions, self.clean_logits = target_model.classify(images)
            self.surviving = self.clean_predictions == labels
        self.predictions = self.clean_predictions.clone()
        self.margins = losses.margin(self.clean_logits, labels)
        """Per image, the lowest margin reached."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Book what the block costs and what it breaks under `name`."""
        before, passes, start = (
            self.surviving.clone(),
            self.target_model.passes,
            time.perf_counter(),
        )
        self.stages.append(cost := StageCost(name, attacked=int(before.sum())))
        yield
        fallen = before & ~self.surviving
        self.broken_in[fallen] = len(self.stages) - 1
        cost.broken, cost.passes = int(fallen.sum()), self.target_model.passes - passes
        cost.seconds = time.perf_counter() - start

    def submit(self, rows: Tensor, candidates: Tensor) -> None:
        """Trust nothing: pull each candidate into budget and range, then ask the model itself."""
        if not len(rows):
            return
        images = self.images[rows]
        candidates = candidates.detach().to(images)
        points = self.threat.around(images).project(candidates.where(~candidates.isnan(), images))
        if not (points - candidates).abs().max() <= ROUNDING:
            self.findings.append(findings.out_of_bounds(self.stages[-1].name))
        predictions, logits = self.target_model.classify(points)
        self.approach(rows, losses.margin(logits, self.labels[rows]))
        winners = first_of_each(rows, (predictions != self.labels[rows]) & self.surviving[rows])
        self.examples[rows[winners]] = points[winners]
        self.predictions[rows[winners]] = predictions[winners]
        self.surviving[rows[winners]] = False

    def approach(self, rows: Tensor, margins: Tensor) -> None:
        """Note how close an attack came."""
        self.margins.scatter_reduce_(0, rows, margins.nan_to_num(torch.inf), "amin")

    def attack(
        self, attack: AttackFunction, tick: Tick = lambda _: None, among: Tensor | None = None
    ) -> None:
        """Run an attack on every image that still stands."""
        chosen = self.surviving if among is None else self.surviving & among
        batches = (
            chosen.nonzero().squeeze(1).split(self.target_model.batch_size) if chosen.any() else ()
        )
        for done, rows in enumerate(batches, 1):
            candidates = attack(
                self.target_model, self.images[rows], self.labels[rows], self.threat
            )
            if not isinstance(candidates, Tensor) or candidates.shape != self.images[rows].shape:
                raise InputError(
                    f"The attack {self.stages[-1].name!r} must return one image for each that it "
                    "is given, as a tensor of the same shape."
                )
            self.submit(rows, candidates)
            tick(done / len(batches))


def first_of_each(rows: Tensor, wanted: Tensor) -> Tensor:
    """Positions of wanted entries, one per distinct row. Writing two to one row would mix them."""
    device, rows, positions = rows.device, rows.cpu(), wanted.nonzero().squeeze(1).cpu()
    first = rows.new_full((int(rows.max()) + 1,), len(rows))
    first.scatter_reduce_(0, rows[positions], positions, "amin")  # which Apple's GPUs lack
    return first[first < len(rows)].to(device)
