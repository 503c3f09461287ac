"""The two attacks that lower the margins in a `PairTable`: gradient search and square search."""

from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from unshaken import losses
from unshaken.attacks import rules, square
from unshaken.attacks.best_point import BestPoint
from unshaken.attacks.blur import blurred, fading_widths
from unshaken.attacks.gradient import Model, Objective, ascend, backprop
from unshaken.evaluation.pair_table import PairTable, pair_margins
from unshaken.evaluation.verifier import Verifier
from unshaken.threats import Region

MOMENTUM = 0.25  # 0 is best on MNIST and 0.5 on small CIFAR-10 networks; this is close to both

POLISH_SIZE = 0.5
WIDE_SHARE = 0.7  # of the large steps, in an ascent that begins beyond the budget


class Ascent(NamedTuple):
    """One gradient search on a pair's margin."""

    start: Literal["last", "corner", "closest"]
    """Where the pair's best ascent ended, a random corner, or the image's closest point."""
    steps: int = 0
    """The number of large steps, whose size and blur decay to zero."""
    blur: float = 1.0
    polish: int = 0
    """The number of small steps after them, on the exact gradient."""
    sparse: bool = False
    """Whether the blur is as wide as a change of a few pixels needs, whatever the model."""
    widening: float = 1.0
    """It begins with this multiple of the budget, which then shrinks."""

    @property
    def budgets(self) -> list[float]:
        """The multiples of the budget, for the steps that end beyond it."""
        wide = int(WIDE_SHARE * self.steps) if self.widening > 1 else 0
        return [1 + (self.widening - 1) * (1 - step / wide) for step in range(wide)]

    @property
    def sizes(self) -> list[float]:
        return rules.cosine_sizes(2.0, self.steps) + rules.cosine_sizes(POLISH_SIZE, self.polish)

    def models(self, verifier: Verifier, region: Region, reduced: bool = False) -> list[Model]:
        """Return the model that each step takes its gradient from."""
        target_model = verifier.target_model
        coarse = (reduced and target_model.in_bfloat16) or target_model.with_gradient
        widths = fading_widths(region, self.steps, self.blur, self.sparse or verifier.is_sparse)
        exact = [target_model.with_gradient] * self.polish
        return [blurred(coarse, width) for width in widths] + exact


class _PairTracker(BestPoint):
    """A `BestPoint` that also keeps the lowest margin over each class."""

    pair_margins: Tensor | None = None

    def _note(self, points: Tensor, logits: Tensor) -> None:
        super()._note(points, logits)
        new, old = pair_margins(logits, self.labels), self.pair_margins
        self.pair_margins = new if old is None else torch.minimum(old, new)


def gradient_search(table: PairTable, pairs: Tensor, ascent: Ascent) -> None:
    """Maximise each pair's target logit minus the true one."""
    sizes, budgets = ascent.sizes, ascent.budgets
    # On a rough model, the restarts are also a check on bfloat16.
    reduced = table.verifier.target_model.in_bfloat16 is not None
    reduced &= ascent.start == "last" or not table.verifier.is_rough
    for batch, region, tracker in _batches(table, pairs):
        match ascent.start:
            case "last":
                points = region.project(region.centre + table.changes[batch])
            case "corner":
                points = region.corner()
            case "closest":
                points = table.closest[table.images[batch]]
        # Margins from bfloat16 are too coarse to keep, and those beyond the budget do not count.
        untracked = ascent.steps if reduced else len(budgets) + bool(budgets)
        models = [
            each if step < untracked else partial(tracker, model=each)
            for step, each in enumerate(ascent.models(table.verifier, region, reduced))
        ]
        objective = target_lead(table.targets[batch], tracker.labels)
        rule = rules.heavy_ball(region, sizes, MOMENTUM)
        if budgets:
            rule = rules.narrowing(region, sizes, MOMENTUM, budgets)
        points = ascend(backprop(models, objective), rule, points, len(sizes))
        table.record_ends(batch, points - region.centre, -objective(tracker.query(points), 0))


def probe_classes(table: PairTable) -> None:
    """Take one step towards several untried classes at once, to see which of them give way."""
    weights = table.untried_weights()
    for batch, region, tracker in _batches(table, table.nearest.nonzero().squeeze(1)):
        leads = weights[table.images[batch]].scatter(1, tracker.labels[:, None], -1)
        models = Ascent("last", 1).models(table.verifier, region, reduced=True)
        slope = backprop(models, partial(_weighted_sum, leads))
        tracker.query(ascend(slope, rules.heavy_ball(region, [2.0], 0), region.centre, 1))


def square_search(table: PairTable, pairs: Tensor, queries: int) -> None:
    """Run the Square attack from each image's closest point, with ever smaller squares."""
    largest = max(2.0, min(table.closest.shape[2:]) / 3)
    sides = [round(largest * (2 / largest) ** (query / queries)) for query in range(queries)]
    for batch, region, tracker in _batches(table, pairs):
        tracker.query(table.closest[table.images[batch]])
        square.search(tracker, region, sides)


def _batches(table: PairTable, waiting: Tensor) -> Iterator[tuple[Tensor, Region, _PairTracker]]:
    """Yield batches of the pairs that still survive, and record what each one's tracker found."""
    verifier = table.verifier
    while len(waiting := waiting[table.surviving[waiting]]):
        batch, waiting = waiting.tensor_split([verifier.target_model.batch_size])
        clean = verifier.images[images := table.images[batch]]
        tracker = _PairTracker(verifier.target_model, clean, verifier.labels[images])
        yield batch, verifier.threat.around(clean), tracker
        assert tracker.pair_margins is not None
        table.record(images, tracker.pair_margins, tracker.points)
        # Where margins are noisy, near misses are verified too.
        promising = tracker.broken | (tracker.margins < verifier.target_model.margin_noise)
        verifier.submit(images[promising], tracker.points[promising])
        verifier.record_margins(images[~promising], tracker.margins[~promising])


def target_lead(targets: Tensor, labels: Tensor) -> Objective:
    return lambda logits, _: losses.pick(logits, targets) - losses.pick(logits, labels)


def _weighted_sum(weights: Tensor, logits: Tensor, _: int) -> Tensor:
    return (weights * logits.where(weights != 0, 0)).sum(1)  # a masked class's logit is -inf
