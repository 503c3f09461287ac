"""The standard suite: a search over (image, wrong class) pairs, in rounds of growing length.

Each round measures its gain: how much further it lowered the margins. It takes only the pairs that
such a gain could break. A gain far above the usual one shows a rough loss surface, on which distant
pairs can break too, so every round then takes more.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.attacks import Square
from unshaken.evaluation import findings, rounds
from unshaken.evaluation.pair_attacks import gradient_search, probe_classes
from unshaken.evaluation.pair_table import PairTable
from unshaken.evaluation.rounds import Round
from unshaken.evaluation.verifier import ROUGH, Verifier
from unshaken.progress import Tick

GAIN_FACTOR = 2  # a round takes the pairs within this many times the 90th percentile of its gains
WIDENING = 1.5  # the slack grows with the roughness, and in the cheap rounds with this power of it
MAX_ROUGHNESS = 4  # a wider search finds nothing more on the roughest models that we know
REACH = 1.8  # a class is tried if its margin is below this multiple of its likely fall
PROBES = 2
SPARSE_GAIN = 0.05  # if the widest blur gains this much, the search starts again with it
USELESS_GRADIENT_GAIN = 0.25  # if square search gains this much, the gradients were of no use

# These are per survivor, as AutoAttack's cost is.
MIN_CLASSES = 0.5  # after each probe, on average
MIN_PASSES = 1.5  # in each round that takes a sample
# A rough model gets this many for each unit of roughness more, on pairs within this many slacks.
ROUGH_PASSES, ROUGH_SLACK = 5, 2.5
MAX_PASSES = 50  # a round goes beyond this only while it keeps breaking images
MIN_SURVIVORS = 150  # fewer survivors than this may still get the passes of this many


def quick(verifier: Verifier, tick: Tick) -> None:
    if not verifier.target_model.lacks_gradient:
        Search(verifier).run(rounds.DESCENT[:1], tick)


def standard(verifier: Verifier, tick: Tick) -> None:
    search, lacks_gradient = Search(verifier), verifier.target_model.lacks_gradient
    usual = (
        rounds.FOR_FEW_PIXELS if verifier.threat.geometry.favours_few_pixels else rounds.STANDARD
    )
    search.run(rounds.ESTIMATED if lacks_gradient else usual, tick)
    if search.found_sparse_changes:  # every round so far had the wrong blur
        verifier.is_sparse = True
        (search := Search(verifier)).run(rounds.STANDARD, tick)
    useless = lacks_gradient or search.gradients_were_useless
    distrusted = verifier.surviving.clone() if useless else search.table.unmoved
    _full_square_attack(search.table, distrusted)


def _full_square_attack(table: PairTable, images: Tensor) -> None:
    """Run AutoAttack's full Square attack on images whose distance cannot be trusted."""
    verifier = table.verifier
    if images.any():
        with verifier.stage("square search, 5000 queries"):
            verifier.attack(Square(steps=5000), among=images)
    if (images & verifier.surviving & (verifier.margins >= table.clean_margins.amin(1))).any():
        verifier.findings.append(findings.UNMOVED)


@dataclass
class _Progress:
    """Which pairs a round has attacked so far, and what it gained on them."""

    plan: Round
    attacked: Tensor
    gains: list[Tensor] = field(default_factory=list)

    @property
    def gain(self) -> float:
        return float(torch.cat(self.gains).quantile(0.9)) if self.gains else 0.0

    def attacked_among(self, count: int) -> Tensor:
        return F.pad(self.attacked, (0, count - len(self.attacked)))


class Search:
    """Decides which pairs of one chunk to attack in each round, and runs the rounds."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier, self.table = verifier, PairTable(verifier)
        self._begun: list[_Progress] = []

    def run(self, plans: tuple[Round, ...], tick: Tick) -> None:
        for done, plan in enumerate(plans, 1):
            if self.verifier.surviving.any() and self._is_worthwhile(plan):
                with self.verifier.stage(plan.name):
                    self._run_round(plan)
            tick(done / len(plans))
            if self.found_sparse_changes or self.gradients_were_useless:
                return

    @property
    def found_sparse_changes(self) -> bool:
        """Whether the model has thresholds that only large changes of a few pixels cross."""
        threat, pixels = self.verifier.threat, self.verifier.images[0].numel()
        is_news = not self.verifier.is_sparse and threat.per_pixel(pixels) < threat.eps
        gains = (each.gain for each in self._begun if each.plan is rounds.WIDE_BLUR)
        return is_news and next(gains, 0) > SPARSE_GAIN

    @property
    def gradients_were_useless(self) -> bool:
        return any(each.gain > USELESS_GRADIENT_GAIN for each in self._begun if each.plan.queries)

    def _is_worthwhile(self, plan: Round) -> bool:
        """A round without a sample is left out if a random model's noise would drown its gain."""
        if plan.sample:
            return True
        noise = self.verifier.target_model.margin_noise / float(self.table.scale.median())
        return (self.verifier.is_rough or not plan.only_if_rough) and not noise > self._slack(plan)

    def _slack(self, plan: Round) -> float:
        return plan.slack * self.verifier.roughness ** (WIDENING if plan.is_descent else 1)

    def _run_round(self, plan: Round) -> None:
        table, first = self.table, not self._begun
        if first:
            margins, targets = table.clean_margins.min(1)
            images = (self.verifier.surviving & margins.isfinite()).nonzero().squeeze(1)
            self._admit(images, targets[images])
        elif not plan.queries:
            self._try_more_classes(fewest=0)
        self._begun.append(progress := _Progress(plan, table.surviving[:0]))
        self._advance(progress, self._fewest(plan))
        # The closest classes dominate a probe, so a second one looks at those that remain.
        for _ in range(min(PROBES, table.margins.shape[1] // 3) if first else 0):
            if self.verifier.surviving.any():
                probe_classes(table)
                self._try_more_classes(int(MIN_CLASSES * self._survivors_to_cover()))

    def _try_more_classes(self, fewest: int) -> None:
        """Add the pairs that have come within reach, and let all pairs catch up on past rounds."""
        self._admit(*self.table.within_reach(REACH, fewest))
        for progress in self._begun:
            if progress.plan.is_descent:
                self._advance(progress, fewest=0)

    def _admit(self, images: Tensor, targets: Tensor) -> None:
        gradient_search(self.table, self.table.add(images, targets), rounds.FIRST_STEP)

    def _survivors_to_cover(self) -> int:
        """Each round's minimum is for these. Estimated gradients are too dear for a minimum."""
        skip = self.verifier.is_repeat or self.verifier.target_model.lacks_gradient
        return 0 if skip else int(self.verifier.surviving.sum())

    def _fewest(self, plan: Round) -> int:
        if plan.every_image:
            return int(self.table.nearest.sum())
        if self.verifier.is_repeat and not plan.is_descent:
            return 0
        affordable = self._survivors_to_cover() / plan.cost
        if_rough = ROUGH_PASSES * (self.verifier.roughness - ROUGH) * affordable
        near = int((self.table.distance < ROUGH_SLACK * self._slack(plan)).sum())
        usual = max(plan.sample, MIN_PASSES * affordable) if plan.sample else 0
        return int(max(usual, min(if_rough, near)))

    def _advance(self, progress: _Progress, fewest: int) -> None:
        """Attack the closest pairs that the round has not had, for as long as its gain warrants."""
        verifier, table, plan = self.verifier, self.table, progress.plan
        survivors = max(int(verifier.surviving.sum()), 0 if verifier.is_repeat else MIN_SURVIVORS)
        most = MAX_PASSES * survivors // plan.cost + 1
        spent = 0
        while True:
            progress.attacked = progress.attacked_among(len(table.images))
            distance = table.distance.masked_fill(~self._eligible(progress), math.inf)
            limit = GAIN_FACTOR * progress.gain + self._slack(plan)
            wanted = max(int((distance < limit).sum()), fewest)
            count = min(wanted, most - spent, int(distance.isfinite().sum()))
            # A long round takes as long for a few stragglers as for a full batch.
            if count <= 0 or (not fewest and count < spent / 7 and not plan.is_descent):
                return
            pairs, before = distance.argsort(stable=True)[:count], table.remaining
            plan.attack(table, pairs)
            gained = (before - table.remaining - verifier.target_model.margin_noise).clamp_min(0)
            progress.attacked[pairs] = True
            progress.gains.append((gained / table.scale)[pairs].nan_to_num(0, 0, 0))
            if plan.usual_gain:
                measured = min(progress.gain / plan.usual_gain, MAX_ROUGHNESS)
                verifier.roughness = max(verifier.roughness, measured)
            fewest, spent = 0, spent + count
            farthest = pairs[count * 2 // 3 :]
            if ((table.remaining[farthest] < 0) & ~table.surviving[farthest]).any():
                fewest, spent = max(2, count // 3), 1  # the farthest broke, so try the next too

    def _eligible(self, progress: _Progress) -> Tensor:
        """A pair must have had the earlier short rounds, or its gain would overstate this one's."""
        eligible = ~progress.attacked
        if progress.plan.queries or progress.plan.every_image:
            return eligible & self.table.nearest
        for earlier in self._begun:
            if earlier is progress or not earlier.plan.is_descent:
                break
            eligible = eligible & earlier.attacked_among(len(eligible))
        return eligible
