"""The verifier, which is the only code that may declare an image broken."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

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

ROUNDING = 1e-5  # a point that the projection moves further than this was outside the budget
ENOUGH_SURVIVORS = 10
ROUGH = 2  # a roughness that calls for the longest rounds, and for full precision


@dataclass
class StageCost:
    """How many images one stage attacked and broke, and what that cost."""

    name: str
    attacked: int = 0
    broken: int = 0
    passes: int = 0
    seconds: float = 0.0


class Verifier:
    """Checks attacks' results on one chunk at one budget, and tracks which images survive."""

    def __init__(
        self,
        target_model: TargetModel,
        threat: Threat,
        images: Tensor,
        labels: Tensor,
        clean: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`clean` holds the images' predictions and logits, if they are already known."""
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
            self.clean_predictions, self.clean_logits = clean or target_model.classify(images)
            self.surviving = self.clean_predictions == labels
        self.predictions = self.clean_predictions.clone()
        self.margins = losses.margin(self.clean_logits, labels)
        """Per image, the lowest margin reached."""
        self.roughness = 1.0
        """The search's gains, as a multiple of those on an ordinary network."""
        self.is_repeat = False
        """Whether a search at a larger budget has measured the model, so that none need again."""
        self.is_sparse = False
        """Whether the search has found that the model yields to large changes of a few pixels."""

    @property
    def is_rough(self) -> bool:
        return self.roughness > ROUGH

    def at_smaller_budget(self, eps: float, rows: Tensor, like: "Verifier") -> "Verifier":
        """Return a verifier of these broken images, having tried their examples within `eps`.

        It inherits what the search of `like` has learnt, if that had enough survivors to learn on.
        """
        threat, clean = replace(self.threat, eps=eps), (self.labels[rows], self.clean_logits[rows])
        smaller = Verifier(self.target_model, threat, self.images[rows], self.labels[rows], clean)
        if like.surviving.sum() >= ENOUGH_SURVIVORS or like.is_rough:
            smaller.roughness = like.roughness * eps / like.threat.eps  # less room, fewer kinks
            smaller.is_repeat = True
        smaller.is_sparse = like.is_sparse
        with smaller.stage("shrunken examples"):
            inside = threat.around(smaller.images).project(self.examples[rows])
            smaller.submit(torch.arange(len(rows), device=rows.device), inside)
        return smaller

    @property
    def attacked_successfully(self) -> Tensor:
        """The rows of the images that are classified correctly, and that an attack broke."""
        return ((self.clean_predictions == self.labels) & ~self.surviving).nonzero().squeeze(1)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Record under `name` what the enclosed block costs, and which images it breaks."""
        before = self.surviving.clone()
        passes, start = self.target_model.passes, time.perf_counter()
        self.stages.append(cost := StageCost(name, attacked=int(before.sum())))
        yield
        broken = before & ~self.surviving
        self.broken_in[broken] = len(self.stages) - 1
        cost.broken, cost.passes = int(broken.sum()), self.target_model.passes - passes
        cost.seconds = time.perf_counter() - start

    def submit(self, rows: Tensor, candidates: Tensor) -> None:
        """Project each candidate into the budget and [0, 1], and keep it if it is misclassified."""
        if not len(rows):
            return
        images = self.images[rows]
        candidates = candidates.detach().to(images)
        points = self.threat.around(images).project(candidates.where(~candidates.isnan(), images))
        if not (points - candidates).abs().max() <= ROUNDING:
            self.findings.append(findings.out_of_bounds(self.stages[-1].name))
        predictions, logits = self.target_model.classify(points)
        self.record_margins(rows, losses.margin(logits, self.labels[rows]))
        verified = first_of_each(rows, (predictions != self.labels[rows]) & self.surviving[rows])
        self.examples[rows[verified]] = points[verified]
        self.predictions[rows[verified]] = predictions[verified]
        self.surviving[rows[verified]] = False

    def record_margins(self, rows: Tensor, margins: Tensor) -> None:
        self.margins.scatter_reduce_(0, rows, margins.nan_to_num(torch.inf), "amin")

    def attack(
        self, attack: AttackFunction, tick: Tick = lambda _: None, among: Tensor | None = None
    ) -> None:
        """Run an attack on the surviving images, or on those of them that `among` marks."""
        chosen = self.surviving if among is None else self.surviving & among
        model = self.target_model
        batches = chosen.nonzero().squeeze(1).split(model.batch_size) if chosen.any() else ()
        for done, rows in enumerate(batches, 1):
            candidates = attack(model, self.images[rows], self.labels[rows], self.threat)
            if not isinstance(candidates, Tensor) or candidates.shape != self.images[rows].shape:
                raise InputError(
                    f"The attack {self.stages[-1].name!r} must return one image for each that it "
                    "is given, as a tensor of the same shape."
                )
            self.submit(rows, candidates)
            tick(done / len(batches))


def first_of_each(rows: Tensor, wanted: Tensor) -> Tensor:
    """Return the first wanted position of each row, since two writes to a row could get mixed."""
    device, rows, positions = rows.device, rows.cpu(), wanted.nonzero().squeeze(1).cpu()
    first = rows.new_full((int(rows.max()) + 1,), len(rows))
    first.scatter_reduce_(0, rows[positions], positions, "amin")  # on the CPU, since MPS lacks this
    return first[first < len(rows)].to(device)
