"""Notice when a run starts to learn its images by heart."""

from itertools import islice
from statistics import fmean
from typing import ClassVar, NamedTuple

from unshaken.methods.hooks import Context, History, Hook, Part, State
from unshaken.methods.parts.averaging import Average, Averaging
from unshaken.methods.step import Step
from unshaken.settings import Proportion

FIRST_EPOCH = 10
EPOCHS_OF_EVIDENCE = 3  # one epoch's gap is noisy
LEAST_RATE = 0.2  # of the highest learning rate: below it, little is left to go wrong


class Onset(NamedTuple):
    epochs_done: int
    lr: float


class Guard(Part):
    """Once the run overfits, the learning rate stays up, weights are averaged and crops widen.

    The average settles them as a falling rate would have, but without fitting ever closer.
    """

    gap: Proportion = 0.1
    """How far training accuracy must lie above the validation images' robust accuracy."""
    widens_augmentation: ClassVar[bool] = True

    def build(self, context: Context) -> Hook:
        return _GuardHook(self, context)

    def onset(self, history: History, since: int = 0) -> Onset | None:
        for done in range(max(FIRST_EPOCH, since), len(history) + 1):
            recent = history[done - EPOCHS_OF_EVIDENCE : done]
            gap = fmean(row["train_accuracy"] - row["val_robust_accuracy"] for row in recent)
            rate, rates = recent[-1]["lr"], (row["lr"] for row in islice(history, done))
            if gap > self.gap and recent[-2]["lr"] >= rate >= LEAST_RATE * max(rates):
                return Onset(done, rate)
        return None


class _GuardHook(Hook):
    def __init__(self, guard: Guard, context: Context) -> None:
        self.guard, self.context = guard, context
        self.onset: Onset | None = None
        self.average: Average | None = None

    def before_epoch(self, history: History) -> None:
        validated = history and "val_robust_accuracy" in history[-1]  # not in a user's own loop
        if validated and not self.onset and (onset := self.guard.onset(history, len(history))):
            self._change_course(onset)
            self.context.say(
                f"Overfitting after epoch {onset.epochs_done}: the learning rate stays up, and "
                "weights are averaged."
            )

    def after_update(self, step: Step) -> None:
        if average := step.clock.branch(lambda: self.average):
            average.update(step.clock)

    def state_dict(self) -> State:
        return {"onset": self.onset, "average": self.average and self.average.state_dict()}

    def load_state_dict(self, state: State) -> None:
        if state["onset"]:
            self._change_course(Onset(*state["onset"]))
        if self.average:
            self.average.load_state_dict(state["average"])

    def _change_course(self, onset: Onset) -> None:
        context, self.onset = self.context, onset
        context.least_lr, context.wide_augmentation = onset.lr, True
        context.selection = context.selection.but(leeway=0)  # later is no longer likely better
        if context.delivered is context.network:
            self.average = Average(context, Averaging().decay, onset.epochs_done)
            context.delivered = self.average.network
