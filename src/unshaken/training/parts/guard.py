"""Notice when a run starts to learn its images by heart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from unshaken.settings import Settings, Share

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

    gap: Share = 0.1
    """Between training accuracy and the validation images' robust accuracy."""

    def onset(self, history: History) -> Onset | None:
        gaps = [row["train_accuracy"] - row["val_robust_accuracy"] for row in history]
        rates = [row["lr"] for row in history]
        peaks = list(accumulate(rates, max))
        for done in range(FIRST_EPOCH, len(history) + 1):
            past_the_peak = LEAST_RATE * peaks[done - 1] <= rates[done - 1] <= rates[done - 2]
            if past_the_peak and fmean(gaps[done - EPOCHS_OF_EVIDENCE : done]) > self.gap:
                return Onset(done, rates[done - 1])
        return None
