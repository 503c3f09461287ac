"""Notice when a run starts to learn its images by heart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from unshaken.settings import Proportion, Settings

FIRST_EPOCH = 10
EPOCHS_OF_EVIDENCE = 3  # one epoch's gap is noisy
LEAST_RATE = 0.2  # of the highest learning rate: below it, little is left to go wrong

History = Sequence[Mapping[str, float]]


@dataclass(frozen=True)
class Onset:
    epochs_done: int
    lr: float


class Guard(Settings):
    """Once the run overfits, the learning rate stays up and the weights are averaged.

    The average settles them as a falling rate would have, but without fitting ever closer.
    """

    gap: Proportion = 0.1
    """Between training accuracy and the validation images' robust accuracy."""

    def onset(self, history: History, since: int = 0) -> Onset | None:
        for done in range(max(FIRST_EPOCH, since), len(history) + 1):
            recent = history[done - EPOCHS_OF_EVIDENCE : done]
            gap = fmean(row["train_accuracy"] - row["val_robust_accuracy"] for row in recent)
            rate, rates = recent[-1]["lr"], (row["lr"] for row in islice(history, done))
            if gap > self.gap and recent[-2]["lr"] >= rate >= LEAST_RATE * max(rates):
                return Onset(done, rate)
        return None
