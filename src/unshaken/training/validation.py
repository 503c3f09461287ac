"""Attack held-out images after each epoch, and keep the weights that did best."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import IFgsm, Pgd
from unshaken.attacks.gradient import Model
from unshaken.attacks.scout import Scout
from unshaken.evaluation.pace import pace_on
from unshaken.runs.files import snapshot
from unshaken.runtime import Network, Team
from unshaken.threat import Threat
from unshaken.training.batches import Batches
from unshaken.training.parts import Selection


@dataclass(frozen=True)
class Score:
    clean: float
    robust: float
    one_class: bool


class Validator:
    """A quick upper bound on robustness: good for ranking epochs, never a verdict."""

    def __init__(self, network: Network, example: Tensor, threat: Threat, least: int) -> None:
        self.threat, self._pace = threat, pace_on(example.device)
        self.batch_size = network.runtime.micro_batch_size or least
        if self._pace.fixed_shapes and not network.runtime.micro_batch_size:
            self.batch_size = max(least, self._pace.batch_size(network.evaluating, example))

    def __call__(self, network: Network, images: Batches, how: Selection, team: Team) -> Score:
        def model(points: Tensor) -> Tensor:
            padded = network.runtime.place(self._pace.padded(points, self.batch_size))
            return network.evaluating(padded)[: len(points)]

        outcomes = []
        for batch, labels, *_ in images.in_order(self.batch_size):
            with torch.no_grad():
                predictions = model(batch).argmax(1)
            right, robust = predictions == labels, 0
            if right.any():
                chosen = network.runtime.place(batch[right])
                robust = _survivors(model, chosen, labels[right], self.threat, how)
            outcomes.append((predictions.cpu(), labels.cpu(), robust))
        guesses, truths, survivors = zip(*chain(*team.collect(outcomes)), strict=True)
        predicted, labels = torch.cat(guesses), torch.cat(truths)
        clean, one_class = (predicted == labels).sum(), losses.nearly_one_class(predicted, labels)
        return Score(int(clean) / len(labels), sum(survivors) / len(labels), one_class)


def _survivors(model: Model, images: Tensor, labels: Tensor, threat: Threat, how: Selection) -> int:
    attack = {
        "margin": Pgd(steps=how.steps, loss="margin", blur=1),
        "pgd": Pgd(steps=how.steps),
        "i-fgsm": IFgsm(steps=how.steps),
    }[how.attack]
    scout = Scout(model, images, labels)
    scout.look(attack(scout, images, labels, threat))
    return int((~scout.broken).sum())


@dataclass
class Best:
    """The best checkpoint so far. One that predicts nearly one class loses to any other."""

    epoch: int = 0
    rank: tuple[float, ...] = ()
    """The highest of any epoch."""
    weights: dict[str, Tensor] | None = None

    def consider(self, epoch: int, score: Score, network: Network, selection: Selection) -> None:
        figures = (score.robust, score.clean) if selection.by == "robust" else (score.clean,)
        rank = (not score.one_class, *figures)
        forgiven = (rank[0], rank[1] + selection.leeway, *rank[2:])
        if forgiven >= tuple(self.rank):
            self.epoch, self.rank = epoch, max(rank, tuple(self.rank))
            self.weights = snapshot(network.module.state_dict())

    @property
    def one_class(self) -> bool:
        return not self.rank[0]
