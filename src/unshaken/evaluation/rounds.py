"""The rounds of the standard suite. Distances and gains are shares of a margin's fall so far."""

from dataclasses import dataclass, replace

from torch import Tensor

from unshaken.evaluation.pair_attacks import Ascent, gradient_search, square_search
from unshaken.evaluation.pair_table import PairTable


@dataclass(frozen=True)
class Round:
    """An attack, and the least that it is given to attack."""

    name: str
    ascents: tuple[Ascent, ...]
    slack: float
    """Pairs this close are taken whatever the gain, to allow for rare jumps."""
    sample: int = 0
    """This many pairs are always taken, to measure the gain."""
    usual_gain: float | None = 0.01
    """The gain on an ordinary network. The first steps have none, as theirs depends on eps."""
    queries: int = 0
    """The length of a square search, which comes before the ascents."""
    only_if_rough: bool = False
    every_image: bool = False
    """It takes each image's closest pair, however far, and no other."""

    @property
    def cost(self) -> int:
        """The passes for each pair."""
        return self.queries + sum(2 * (each.steps + each.polish) + 1 for each in self.ascents)

    @property
    def is_descent(self) -> bool:
        """Whether it is a short round that goes on from where the one before stopped."""
        return self.ascents[0].start == "last" and not self.ascents[0].polish

    def attack(self, table: PairTable, pairs: Tensor) -> None:
        if self.queries:
            square_search(table, pairs, self.queries)
        for ascent in self.ascents:
            gradient_search(table, pairs, ascent)


def _square(queries: int, slack: float, sample: int = 0) -> Round:
    name, polish = f"square search, {queries} queries", Ascent("closest", polish=queries // 10)
    return Round(name, (polish,), slack, sample, queries=queries, only_if_rough=not sample)


FIRST_STEP = Ascent("last", 1)  # from the clean image, which is optimal for a linear model

DESCENT = (
    Round("first steps", (Ascent("last", 2),), 0.1, sample=6, usual_gain=None),
    Round("gradient search, 4 steps", (Ascent("last", 4),), 0.05, sample=6, usual_gain=0.06),
    Round("gradient search, 10 steps", (Ascent("last", 10),), 0.025, sample=6, usual_gain=0.015),
)
ESTIMATED = tuple(replace(each, sample=2) for each in DESCENT)  # a gradient costs thousands here
WIDE_BLUR = Round(
    "restart, 20 steps", (Ascent("corner", 20, blur=2, polish=8, sparse=True),), 0.015, sample=3
)
# Restarts with the same blur end in the same optimum, so they vary it.
STANDARD = (
    *DESCENT,
    Round("exact gradient, 20 steps", (Ascent("last", polish=20),), 0.025, sample=4),
    WIDE_BLUR,
    Round("restart, 60 steps", (Ascent("corner", 60, polish=15),), 0.012),
    Round(
        "restarts, 50 steps",
        (Ascent("corner", 50, blur=2, polish=15), Ascent("corner", 50, blur=0)),
        0.005,
        only_if_rough=True,
    ),
    Round("restart, 150 steps", (Ascent("corner", 150, polish=30),), 0.004, only_if_rough=True),
    Round("exact gradient, 50 steps", (Ascent("last", polish=50),), 0.002),
    _square(50, 0.002, sample=4),  # every model gets this one, as a check of its gradients
    *(_square(queries, 0.001) for queries in (200, 800, 1600)),
)


def _narrowing(steps: int, widening: float, blur: float = 0.35) -> Ascent:
    return Ascent("corner", steps, blur, polish=steps // 5, sparse=True, widening=widening)


# A few pixels that move together can take a margin that no small step reduces, so the descent says
# little about an image's distance. These optima are many, so the restarts vary how wide they begin.
FOR_FEW_PIXELS = (
    *DESCENT[:2],
    Round("narrowing, 20 steps", (_narrowing(20, 6),), 0, sample=1, every_image=True),
    Round("narrowing, 30 steps", (_narrowing(30, 3, blur=0.15),), 0.08, sample=6),
    Round("narrowing, 50 steps", (_narrowing(50, 8),), 0.06, sample=4),
    Round("narrowing restarts", (_narrowing(50, 2, blur=0), _narrowing(50, 4)), 0.03),
    Round("narrowing, 150 steps", (_narrowing(150, 6), _narrowing(50, 2, blur=0.1)), 0.02),
    Round("exact gradient, 20 steps", (Ascent("last", polish=20),), 0.01),
    _square(50, 0.002, sample=4),
    _square(200, 0.001),
)
