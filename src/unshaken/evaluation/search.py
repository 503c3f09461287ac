"""The standard suite: a race of (image, wrong class) pairs, in ever longer heats.

Each heat measures how much closer it still got. That gain decides which pairs the next heat takes,
so a model whose gradients mislead gets a wide search, and an ordinary one a narrow search.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks import Square
from unshaken.evaluation import findings
from unshaken.evaluation.pair_table import PairTable
from unshaken.evaluation.verifier import Verifier
from unshaken.progress import Tick

Climbs = tuple[tuple[int, tuple[int, ...]], ...]

# Steps, and a restart for each multiple of the blur. One blur always leads into the same basin, so
# the closest pairs also get a wider one, and the exact gradient.
CLIMBS = ((3, (1,)), (8, (1,)), (20, (1, 0)), (50, (2, 0)), (150, (1,)))
QUERIES = (50, 200, 800, 1600)  # every model gets the first two, as an audit of its gradients

SAFETY = 3  # the most that any pair went on to gain was 1 to 4 times a heat's 90th percentile
SLACK = 0.6  # over the last heat's steps: room for the rare jump on a smooth model
REACH = 2  # a class is tried if this multiple of the lead removed elsewhere would close its lead
LEAST = (
    800  # passes that a heat may always spend on up to 1,000 images, so few get a thorough search
)
MOST = 50  # passes per survivor that a heat may spend before it must break images to go on
CROWD = 150  # fewer survivors get the allowance of this many
MISLEADING_GAIN = 0.04  # a gain, after the first heat, that ordinary models stay below
USELESS = 0.25  # a gain by squares which shows that the gradients told us next to nothing


def opening(verifier: Verifier, tick: Tick) -> None:
    Search(verifier).run(CLIMBS[:1], (), tick)


def full(verifier: Verifier, tick: Tick) -> None:
    Search(verifier).run(CLIMBS, QUERIES, tick)


def _misleading(gains: list[float]) -> bool:
    return max(gains[1:], default=0) > MISLEADING_GAIN


class Search:
    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        self.pair_table = PairTable(verifier)
        self.tried = torch.zeros_like(self.pair_table.left, dtype=torch.bool)
        self.gain = 0.0
        self.least = LEAST * math.ceil(len(verifier.labels) / 1000)

    def run(self, climbs: Climbs, queries: tuple[int, ...], tick: Tick) -> None:
        verifier = self.verifier
        if not verifier.target_model.lacks_gradient:
            self._heats(climbs, queries, tick)
        if queries:
            useless = verifier.target_model.lacks_gradient or self.gain > USELESS
            self._search_blindly(verifier.surviving.clone() if useless else self.pair_table.unmoved)

    def _heats(self, climbs: Climbs, queries: tuple[int, ...], tick: Tick) -> None:
        verifier, heats, gains = self.verifier, len(climbs) + len(queries), list[float]()
        with verifier.stage("first steps"):
            self._open()
        previous = 1
        for steps, blurs in climbs:
            # The last heat checks the others. Where gradients mislead, any iterate may be the best.
            if steps == CLIMBS[-1][0] or _misleading(gains):
                self.pair_table.in_bfloat16 = None
            with verifier.stage(f"climbs of {steps} steps"):
                self._first_step(self.pair_table.at_start < self._reach())
                self._climbing_heat(steps, blurs, SLACK / previous)
            previous = steps
            gains.append(self.gain)
            tick(len(gains) / heats)
        for count in queries:
            with verifier.stage(f"squares, {count} queries"):
                self._square_heat(count)
            gains.append(self.gain)
            tick(len(gains) / heats)
            if self.gain > USELESS:
                break
        if _misleading(gains):
            verifier.findings.append(findings.MISLEADING_GRADIENTS)

    def _search_blindly(self, images: Tensor) -> None:
        """Where no ranking can be trusted, each image gets AutoAttack's whole square search."""
        verifier = self.verifier
        if images.any():
            with verifier.stage("squares, 5000 queries"):
                verifier.attack(Square(steps=5000), among=images)
        at_start = self.pair_table.at_start.amin(1)
        if (images & verifier.surviving & (verifier.margins >= at_start)).any():
            verifier.findings.append(findings.UNMOVED)

    def _open(self) -> None:
        leads, classes = self.pair_table.at_start, self.tried.shape[1]
        self._first_step(F.one_hot(leads.argmin(1), classes).bool())
        # The closest images try every class, to learn how far each class moves.
        closest = self.pair_table.distance.amin(1).argsort()[: max(8, self.least // 3 // classes)]
        self._first_step(torch.zeros_like(self.tried).index_fill(0, closest, True))
        self._climbing_heat(*CLIMBS[0], slack=0)  # how much does a single step leave undone?

    def _first_step(self, field: Tensor) -> None:
        """One step from the clean image, which on a linear model is the exact answer."""
        new = field & ~self.tried & self.pair_table.at_start.isfinite()
        self.tried |= new & self.verifier.surviving[:, None]
        images, targets = new.nonzero().T
        self.pair_table.climb(images, targets, lambda region, _: region.centre, steps=1)

    def _reach(self) -> Tensor:
        """Per pair, a bound on the lead it may lose: by its image's other classes, or its class."""
        removed = self.pair_table.removed
        by_class = (removed * self.tried).sum(0) / self.tried.sum(0).clamp_min(1)
        reach = (REACH + SAFETY * self.gain) * torch.maximum(removed.amax(1, True), by_class)
        return reach.masked_fill(self.pair_table.unmoved[:, None], math.inf)

    def _climbing_heat(self, steps: int, blurs: tuple[int, ...], slack: float) -> None:
        def attack(images: Tensor, targets: Tensor) -> None:
            climb = partial(
                self.pair_table.climb, images, targets, lambda region, _: region.corner()
            )
            for blur in blurs:
                climb(steps, blur=blur)

        self._heat(self.tried, attack, cost=(2 * steps + 1) * len(blurs), slack=slack)

    def _square_heat(self, queries: int) -> None:
        pair_table = self.pair_table

        def attack(images: Tensor, _: Tensor) -> None:
            pair_table.search_squares(images, queries)
            targets, steps = pair_table.left[images].argmin(1), queries // 10
            pair_table.climb(
                images, targets, lambda _, rows: pair_table.closest[rows], steps, 0.5, 0
            )

        nearest = F.one_hot(pair_table.distance.argmin(1), self.tried.shape[1]).bool()
        self._heat(nearest, attack, cost=1.2 * queries, slack=0)

    def _heat(
        self, eligible: Tensor, attack: Callable[[Tensor, Tensor], None], cost: float, slack: float
    ) -> None:
        """Attack the pairs that the last heat's gain puts in doubt, and measure this heat's."""
        pair_table, surviving, classes = self.pair_table, self.verifier.surviving, eligible.shape[1]
        distance = pair_table.distance.masked_fill(~eligible, math.inf).flatten()
        survivors = max(int(surviving.sum()), CROWD)
        in_doubt = int((distance < SAFETY * self.gain + slack).sum())
        least = (
            self.least + 2 * MOST * self.gain * survivors
        )  # on a rough model, far pairs fall too
        if self.verifier.audited:  # no need to learn the model's sort again
            least = 2 * MOST * self.gain * int(surviving.sum())
        count = int(min(max(in_doubt * cost, least), MOST * survivors) / cost)

        queue = distance.argsort(stable=True)[: int(distance.isfinite().sum())]
        before, gains = pair_table.left.clone(), []
        while count and len(queue):
            pairs = queue[:count] // classes, queue[:count] % classes
            attack(*pairs)
            gained = (
                before - pair_table.left - self.verifier.target_model.margin_noise
            )  # beyond luck
            gains.append((gained.clamp_min(0) / pair_table.scale)[pairs])
            if not (pair_table.left[pairs][count * 2 // 3 :] < 0).any():
                break
            queue = queue[count:]  # pairs in the far third fell, so the field was too narrow
            queue = queue[surviving[queue // classes]]
        if gains:
            self.gain = max(float(torch.cat(gains).quantile(0.9)), self.gain / SAFETY)
