"""The standard suite: a search over (image, wrong class) pairs, in rounds of growing length.

Each round measures its gain: how much further it lowered the margins. The gain decides how many
pairs the next round takes, so the search is wide only for a model whose gradients mislead.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks import Square
from unshaken.evaluation import findings
from unshaken.evaluation.pair_table import PairTable
from unshaken.evaluation.verifier import Verifier
from unshaken.progress import Tick
from unshaken.threats import Region

GradientRounds = tuple[tuple[int, tuple[int, ...]], ...]

# Each round has a number of steps, and one restart per blur strength. Restarts with the same blur
# end in the same optimum, so the closest pairs also get a wider blur and the exact gradient (0).
GRADIENT_ROUNDS = ((3, (1,)), (8, (1,)), (20, (1, 0)), (50, (2, 0)), (150, (1,)))
SQUARE_ROUNDS = (50, 200, 800, 1600)  # queries; every model gets two, as a check of its gradients

GAIN_FACTOR = 3  # in trials, no pair later gained more than 1 to 4 times a round's 90th percentile
SLACK = 0.6  # divided by the previous round's steps; allows for rare jumps on a smooth model
REACH = 2  # a pair is tried if its margin is below this multiple of the reduction seen elsewhere
MIN_PASSES = 800  # a round may always spend this per 1,000 images, so small sets are searched well
MAX_PASSES = 50  # per survivor; a round goes beyond this only while it keeps breaking images
MIN_SURVIVORS = 150  # fewer survivors than this still get the passes of this many
MISLEADING_GAIN = 0.04  # after the first round, the gain on an ordinary model stays below this
USELESS_GRADIENT_GAIN = 0.25  # if square search gains this much, the gradients were of no use


def quick(verifier: Verifier, tick: Tick) -> None:
    Search(verifier).run(GRADIENT_ROUNDS[:1], (), tick)


def standard(verifier: Verifier, tick: Tick) -> None:
    Search(verifier).run(GRADIENT_ROUNDS, SQUARE_ROUNDS, tick)


def _random_corner(region: Region, _: Tensor) -> Tensor:
    return region.corner()


def _misleading(gains: list[float]) -> bool:
    return max(gains[1:], default=0) > MISLEADING_GAIN


class Search:
    """Decides which pairs of one chunk to attack in each round, and runs the rounds."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.table = PairTable(verifier)
        self.tried = torch.zeros_like(self.table.margins, dtype=torch.bool)
        self.gain = 0.0
        self.min_passes = MIN_PASSES * math.ceil(len(verifier.labels) / 1000)

    def run(self, rounds: GradientRounds, queries: tuple[int, ...], tick: Tick) -> None:
        verifier = self.verifier
        if not verifier.target_model.lacks_gradient:
            self._run_rounds(rounds, queries, tick)
        if queries:
            useless = verifier.target_model.lacks_gradient or self.gain > USELESS_GRADIENT_GAIN
            self._full_square_attack(verifier.surviving.clone() if useless else self.table.unmoved)

    def _run_rounds(self, rounds: GradientRounds, queries: tuple[int, ...], tick: Tick) -> None:
        verifier, total, gains = self.verifier, len(rounds) + len(queries), list[float]()
        with verifier.stage("first steps"):
            self._first_round()
        previous = 1
        for steps, blurs in rounds:
            # Use full precision for the last round, a check on the others, or if gradients mislead.
            if steps == GRADIENT_ROUNDS[-1][0] or _misleading(gains):
                self.table.in_bfloat16 = None
            with verifier.stage(f"gradient search, {steps} steps"):
                self._first_step(self.table.clean_margins < self._reach())
                self._gradient_round(steps, blurs, SLACK / previous)
            previous = steps
            gains.append(self.gain)
            tick(len(gains) / total)
        for count in queries:
            with verifier.stage(f"square search, {count} queries"):
                self._square_round(count)
            gains.append(self.gain)
            tick(len(gains) / total)
            if self.gain > USELESS_GRADIENT_GAIN:
                break
        if _misleading(gains):
            verifier.findings.append(findings.MISLEADING_GRADIENTS)

    def _full_square_attack(self, images: Tensor) -> None:
        """Run AutoAttack's full Square attack on images whose distance cannot be trusted."""
        verifier = self.verifier
        if images.any():
            with verifier.stage("square search, 5000 queries"):
                verifier.attack(Square(steps=5000), among=images)
        clean_margins = self.table.clean_margins.amin(1)
        if (images & verifier.surviving & (verifier.margins >= clean_margins)).any():
            verifier.findings.append(findings.UNMOVED)

    def _first_round(self) -> None:
        margins, classes = self.table.clean_margins, self.tried.shape[1]
        self._first_step(F.one_hot(margins.argmin(1), classes).bool())
        # The closest images try every class, to learn how far each class moves.
        closest = self.table.distance.amin(1).argsort()[: max(8, self.min_passes // 3 // classes)]
        self._first_step(torch.zeros_like(self.tried).index_fill(0, closest, True))
        self._gradient_round(*GRADIENT_ROUNDS[0], slack=0)  # measures what one step missed

    def _first_step(self, pairs: Tensor) -> None:
        """Give each untried pair one step from the clean image: optimal for a linear model."""
        new = pairs & ~self.tried & self.table.clean_margins.isfinite()
        self.tried |= new & self.verifier.surviving[:, None]
        images, targets = new.nonzero().T
        self.table.gradient_search(images, targets, lambda region, _: region.centre, steps=1)

    def _reach(self) -> Tensor:
        """Estimate how far each pair's margin could fall, from its image's and class's pairs."""
        reduction = self.table.reduction
        by_class = (reduction * self.tried).sum(0) / self.tried.sum(0).clamp_min(1)
        reach = (REACH + GAIN_FACTOR * self.gain) * torch.maximum(reduction.amax(1, True), by_class)
        return reach.masked_fill(self.table.unmoved[:, None], math.inf)

    def _gradient_round(self, steps: int, blurs: tuple[int, ...], slack: float) -> None:
        def attack(images: Tensor, targets: Tensor) -> None:
            for blur in blurs:
                self.table.gradient_search(images, targets, _random_corner, steps, blur=blur)

        self._round(self.tried, attack, cost=(2 * steps + 1) * len(blurs), slack=slack)

    def _square_round(self, queries: int) -> None:
        table = self.table

        def attack(images: Tensor, _: Tensor) -> None:
            table.square_search(images, queries)
            targets, steps = table.margins[images].argmin(1), queries // 10
            table.gradient_search(
                images, targets, lambda _, rows: table.closest[rows], steps, 0.5, 0
            )

        nearest = F.one_hot(table.distance.argmin(1), self.tried.shape[1]).bool()
        self._round(nearest, attack, cost=1.2 * queries, slack=0)

    def _round(
        self, eligible: Tensor, attack: Callable[[Tensor, Tensor], None], cost: float, slack: float
    ) -> None:
        """Attack the pairs that the previous gain puts within reach, and measure the new gain."""
        table, surviving, classes = self.table, self.verifier.surviving, eligible.shape[1]
        distance = table.distance.masked_fill(~eligible, math.inf).flatten()
        survivors = max(int(surviving.sum()), MIN_SURVIVORS)
        in_reach = int((distance < GAIN_FACTOR * self.gain + slack).sum())
        # A high gain means a rough loss surface, on which distant pairs can break too.
        min_passes = self.min_passes + 2 * MAX_PASSES * self.gain * survivors
        if self.verifier.searched_before:  # the model's behaviour is known, so skip the minimum
            min_passes = 2 * MAX_PASSES * self.gain * int(surviving.sum())
        count = int(min(max(in_reach * cost, min_passes), MAX_PASSES * survivors) / cost)

        queue = distance.argsort(stable=True)[: int(distance.isfinite().sum())]
        before, gains = table.margins.clone(), []
        while count and len(queue):
            pairs = queue[:count] // classes, queue[:count] % classes
            attack(*pairs)
            gained = before - table.margins - self.verifier.target_model.margin_noise
            gains.append((gained.clamp_min(0) / table.scale)[pairs])
            if not (table.margins[pairs][count * 2 // 3 :] < 0).any():
                break
            queue = queue[count:]  # some of the farthest third broke, so try the next pairs too
            queue = queue[surviving[queue // classes]]
        if gains:
            self.gain = max(float(torch.cat(gains).quantile(0.9)), self.gain / GAIN_FACTOR)
