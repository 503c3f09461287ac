"""Attack held-out images after each epoch."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from unshaken.attacks import IFgsm, Pgd
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.gradient import Model
from unshaken.distributed import SINGLE_PROCESS, World
from unshaken.evaluation.batching import batching_on
from unshaken.methods.hooks import Context
from unshaken.methods.parts import Selection
from unshaken.models import parameter_type
from unshaken.models.calibration import fit_temperature
from unshaken.runtime import Network, isolated
from unshaken.runtime.memory import activation_bytes
from unshaken.statistics import nearly_one_class
from unshaken.threats import Threat
from unshaken.training.batches import Batch, Batches
from unshaken.training.plan import Plan

SMALL_BYTES = 2**27  # of activations
EARLY_STOP_PROBE = Selection(attack="pgd", steps=5)


@dataclass(frozen=True)
class Score:
    """Accuracy on the validation images, and the temperature that calibrates them."""

    clean: float
    robust: float
    one_class: bool
    temperature: float = 1.0


class Validator:
    """A quick upper bound on robustness: good for ranking epochs, never a verdict."""

    def __init__(self, plan: Plan, network: Network) -> None:
        self.plan, self._batching = plan, batching_on(plan.runtime.device)
        self._batches = partial(Batches, runtime=plan.runtime, dtype=parameter_type(plan.model))
        self._ours = self._batches(plan.validation.select(plan.world.part_of(len(plan.validation))))
        self._size = plan.runtime.micro_batch_size or self._batch_size(network)

    def _batch_size(self, network: Network) -> int:
        """Larger batches are quicker, but validation must not set the run's peak memory."""
        plan = self.plan
        example = next(self._batches(plan.validation.limited(2)).in_order(2)).images
        if self._batching.fixed_shapes:
            return self._batching.batch_size(network.evaluating, example)
        with isolated(0, plan.runtime.device):
            fitting = SMALL_BYTES // max(1, activation_bytes(network.evaluating, example))
        # The blur keeps about half as much again as a training pass does.
        return max(2, plan.local_batch_size // 2, min(2 * plan.local_batch_size, fitting))

    def __call__(self, network: Network) -> Score:
        return self._score(network, self._ours, self.plan.method.selection, self.plan.world)

    def probe(self, network: Network) -> float:
        """FBF's early stop watches this: the robust accuracy of one training batch."""
        images = self._batches(self.plan.training.limited(self.plan.method.batch_size))
        return self._score(network, images, EARLY_STOP_PROBE, SINGLE_PROCESS).robust

    def seconds(self, context: Context) -> float:
        """For an epoch's validation, judged by one batch."""
        before, images = time.monotonic(), self.plan.validation.limited(self._size)
        self._score(context.network, self._batches(images), context.selection, SINGLE_PROCESS)
        networks = 2 if context.validates_live else 1
        return (time.monotonic() - before) * networks * len(self._ours.labels) / len(images)

    def _score(self, network: Network, images: Batches, how: Selection, world: World) -> Score:
        def model(points: Tensor) -> Tensor:
            padded = network.runtime.place(self._batching.padded(points, self._size))
            return network.evaluating(padded)[: len(points)]

        # The same noise every epoch, so that a change in the score comes from the weights.
        with isolated(self.plan.config.seed, self.plan.runtime.device):
            outcomes = [self._outcome(model, batch, how) for batch in images.in_order(self._size)]
        outputs, truths, survivors = zip(*chain(*world.all_gather(outcomes)), strict=True)
        logits, labels = torch.cat(outputs), torch.cat(truths)
        predicted, count = logits.argmax(1), len(labels)
        return Score(
            int((predicted == labels).sum()) / count,
            sum(survivors) / count,
            nearly_one_class(predicted, labels),
            fit_temperature(logits, labels) if self.plan.method.calibrates else 1.0,
        )

    def _outcome(self, model: Model, batch: Batch, how: Selection) -> tuple[Tensor, Tensor, int]:
        with torch.no_grad():
            logits = model(batch.images)
        right, robust = logits.argmax(1) == batch.labels, 0
        if right.any():
            images = self.plan.runtime.place(batch.images[right])
            labels = batch.labels[right]
            every = (_survivors(model, images, labels, each, how) for each in self.plan.threats)
            robust = int(torch.stack([*every]).all(0).sum())
        return logits.cpu(), batch.labels.cpu(), robust


def _survivors(
    model: Model, images: Tensor, labels: Tensor, threat: Threat, how: Selection
) -> Tensor:
    attack = {
        "margin": Pgd(steps=how.steps, loss="margin", blur=1),
        "pgd": Pgd(steps=how.steps),
        "i-fgsm": IFgsm(steps=how.steps),
    }[how.attack]
    best_point = BestPoint(model, images, labels)
    best_point.query(attack(best_point, images, labels, threat))
    return ~best_point.broken
