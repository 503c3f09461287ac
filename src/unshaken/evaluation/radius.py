"""Find each broken image's radius: the smallest change that makes the model wrong."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from unshaken import losses
from unshaken.evaluation.minimum_norm import ROUNDS, MinimumNormSearch, Round
from unshaken.evaluation.verifier import Verifier

BISECTIONS = 6
STEP_DOWN = 0.98  # the suite searches this far below the radii that it checks
TOLERATED_SHARE = 0.01  # of the radii, which the suite may find to be clearly too large
BUDGETS = 8  # if more are, it searches at this many budgets
CLEARANCE = 3e-6  # of the logits' size: an example this far past it is wrong in any batch


class Radii:
    """Holds each image's smallest verified example. It lowers the verifier's own in place."""

    def __init__(self, verifier: Verifier) -> None:
        self.verifier = verifier
        lengths = verifier.threat.length(verifier.examples - verifier.images)
        self.values = lengths.clamp_max(verifier.threat.eps).where(~verifier.surviving, math.inf)
        """Per image: 0 if it is wrong as it is, and infinity if it survived the budget."""
        self.clearance = CLEARANCE * verifier.clean_logits.nan_to_num(0, 0, 0).abs().amax(1)

    def adopt(self, rows: Tensor, smaller: Verifier) -> None:
        """Take the examples that were verified at a smaller budget, for these of our images."""
        broken = ~smaller.surviving
        examples, predictions = smaller.examples[broken], smaller.predictions[broken]
        self._keep(rows[broken], examples, predictions, smaller.threat.eps)

    def _submit(self, rows: Tensor, candidates: Tensor) -> Tensor:
        """Keep each candidate that the model gets clearly wrong, and return which those were."""
        verifier = self.verifier
        predictions, logits = verifier.target_model.classify(candidates)
        wrong = predictions != verifier.labels[rows]
        wrong &= ~(losses.margin(logits, verifier.labels[rows]) > -self.clearance[rows])
        self._keep(rows[wrong], candidates[wrong], predictions[wrong], verifier.threat.eps)
        return wrong

    def _keep(self, rows: Tensor, examples: Tensor, predictions: Tensor, budget: float) -> None:
        verifier = self.verifier
        # Rounding can make a change within the budget measure a little more.
        lengths = verifier.threat.length(examples - verifier.images[rows]).clamp_max(budget)
        smaller = lengths < self.values[rows]
        rows = rows[smaller]
        self.values[rows] = lengths[smaller]
        verifier.examples[rows] = examples[smaller]
        verifier.predictions[rows] = predictions[smaller]

    def minimise(self, search: Callable[[Verifier], None]) -> None:
        """`search` runs the suite, which checks the radii and, on a rough model, corrects them."""
        verifier = self.verifier
        if not len(rows := verifier.attacked_successfully):
            return
        with verifier.stage("radius"):
            self._shrink(rows, ROUNDS)
            before = self.values.clone()
            check = self._search_below(float(before[rows].median()) * STEP_DOWN, verifier, search)
            self._shrink((self.values < before).nonzero().squeeze(1), ROUNDS[-2:])
            if (self.values < before * STEP_DOWN).sum() > max(1, TOLERATED_SHARE * len(rows)):
                before = self.values.clone()
                self._search_down(check, search)
                self._shrink((self.values < before).nonzero().squeeze(1), ROUNDS[-2:])

    def _search_down(self, last: Verifier, search: Callable[[Verifier], None]) -> None:
        """Search at ever smaller budgets, each time on the images that no search has failed on."""
        budget = self.verifier.threat.eps
        for left in range(BUDGETS, 0, -1):
            radii = self.values[(self.values > 0) & (self.values <= budget)]
            if not len(radii):
                return
            ceiling, budget = budget, float(radii.float().quantile(1 - 1 / left)) * STEP_DOWN
            last = self._search_below(budget, last, search, ceiling)

    def _search_below(
        self,
        budget: float,
        like: Verifier,
        search: Callable[[Verifier], None],
        ceiling: float | None = None,
    ) -> Verifier:
        """Run the suite at this budget, on the images whose radius is between it and `ceiling`."""
        within = (self.values > budget) & (self.values <= (ceiling or self.verifier.threat.eps))
        rows = within.nonzero().squeeze(1)
        search(smaller := self.verifier.at_smaller_budget(budget, rows, like))
        self.adopt(rows, smaller)
        self.verifier.is_sparse |= smaller.is_sparse
        return smaller

    def _shrink(self, rows: Tensor, rounds: tuple[Round, ...]) -> None:
        if not len(rows):
            return
        if self.verifier.target_model.lacks_gradient:  # estimates are too dear for so many steps
            self._bisect(rows, 2 * BISECTIONS)
            return
        self._bisect(rows, BISECTIONS)
        search = MinimumNormSearch(self.verifier, rows, self.values, every_class=rounds is ROUNDS)
        for plan in rounds:
            for found in search.run(plan, self.clearance):
                self._submit(*found)

    def _bisect(self, rows: Tensor, times: int) -> None:
        """Shrink each example in its own direction."""
        verifier = self.verifier
        for batch in rows.split(verifier.target_model.batch_size):
            images, low = verifier.images[batch], torch.zeros_like(self.values[batch])
            for _ in range(times):
                middle = (low + self.values[batch]) / 2
                shrunk = verifier.threat.with_budgets(middle).around(images).project
                low = low.where(self._submit(batch, shrunk(verifier.examples[batch])), middle)
