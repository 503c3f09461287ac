"""Attack held-out images after each epoch, and keep the weights that did best."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import IFgsm, Pgd
from unshaken.attacks.scout import Scout
from unshaken.runs.files import snapshot
from unshaken.runtime import Network, Team
from unshaken.threat import Threat
from unshaken.training.batches import Batch
from unshaken.training.parts import Selection


@dataclass(frozen=True)
class Score:
    clean: float
    robust: float
    one_class: bool


def validate(
    network: Network, batches: Iterable[Batch], threat: Threat, selection: Selection, team: Team
) -> Score:
    """A quick upper bound on robustness: good for ranking epochs, never a verdict."""
    outcomes = []
    for images, labels, *_ in batches:
        with torch.no_grad():
            predictions = network.evaluating(images).argmax(1)
        right, robust = predictions == labels, 0
        if right.any():
            robust = _survivors(network, images[right], labels[right], threat, selection)
        outcomes.append((predictions.cpu(), labels.cpu(), robust))
    guesses, truths, survivors = zip(*chain(*team.collect(outcomes)), strict=True)
    predicted, labels = torch.cat(guesses), torch.cat(truths)
    clean, one_class = int((predicted == labels).sum()), losses.nearly_one_class(predicted, labels)
    return Score(clean / len(labels), sum(survivors) / len(labels), one_class)


def _survivors(
    network: Network, images: Tensor, labels: Tensor, threat: Threat, selection: Selection
) -> int:
    attack = {
        "margin": Pgd(steps=selection.steps, loss="margin", blur=1),
        "pgd": Pgd(steps=selection.steps),
        "i-fgsm": IFgsm(steps=selection.steps),
    }[selection.attack]
    scout = Scout(network.evaluating, images, labels)
    scout.look(attack(scout, network.runtime.place(images), labels, threat))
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
