"""How far a run has come. Every schedule reads this, so it works at any length."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from unshaken.distributed import World
from unshaken.errors import InputError
from unshaken.runtime.fused import Scalar

if TYPE_CHECKING:
    from unshaken.acceleration.replay import HostValues

T = TypeVar("T")


class Clock:
    """The position in a run of a fixed number of epochs."""

    def __init__(self, epochs: int, batches: int) -> None:
        self.epochs = epochs
        self.batches = batches  # per epoch
        self.step = 0
        self.origin = (0, 0)
        """The epoch and step since which an epoch has had this many batches."""
        self.host_values: HostValues | None = None

    def value(self, read: Callable[[], float]) -> Scalar:
        """Return `read()`. In a step that a GPU graph replays, it is a tensor on the device."""
        return self.host_values.value(read) if self.host_values else read()

    def branch(self, read: Callable[[], T]) -> T:
        """Return `read()`, which decides what a step does. Each outcome gets its own GPU graph."""
        return self.host_values.branch(read) if self.host_values else read()

    @property
    def epoch(self) -> int:
        return self.origin[0] + (self.step - self.origin[1]) // self.batches

    @property
    def batch(self) -> int:
        return (self.step - self.origin[1]) % self.batches

    def rebatch(self, batches: int) -> None:
        """Between two epochs, change the length of those to come."""
        self.origin, self.batches = (self.epoch, self.step), batches

    @property
    def total_steps(self) -> float:
        return self.origin[1] + (self.epochs - self.origin[0]) * self.batches

    @property
    def progress(self) -> float:
        """The share of the run that lies before this step."""
        return (self.epoch * self.batches + self.batch) / (self.epochs * self.batches)

    # With a single epoch, a value held per epoch would never move. It then follows the steps.

    @property
    def epoch_start(self) -> float:
        return self.epoch / self.epochs if self.epochs > 1 else self.progress

    @property
    def epoch_end(self) -> float:
        return (self.epoch + 1) / self.epochs if self.epochs > 1 else self.progress

    @property
    def finished(self) -> bool:
        return self.progress >= 1

    def tick(self) -> None:
        self.step += 1

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "origin": self.origin, "batches": self.batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.origin = state["step"], tuple(state["origin"])
        self.batches = state["batches"]

    def check_running(self) -> None:
        if self.finished:
            raise InputError(
                f"All {self.step} planned steps are done, and the schedules end here. "
                "Give the Trainer the epochs and batches that your loop really runs."
            )


class Countdown(Clock):
    """A run that ends at a time. Its epochs are not known ahead, so all schedules move per step."""

    def __init__(self, batches: int, world: World) -> None:
        super().__init__(1, batches)
        self._world = world
        self._progress = self._done = 0.0
        self._start = self._end = 0.0

    def run_until(self, end: float, progress: float = 0.0) -> None:
        """Spread the rest of the run from now to `end`, a reading of `time.monotonic`."""
        self._progress = self._done = progress
        self._start, self._end = time.monotonic(), end

    @property
    def total_steps(self) -> float:
        return self.step / self._progress if self._progress else 1.0

    @property
    def progress(self) -> float:
        return self._progress

    def tick(self) -> None:
        super().tick()
        used = (time.monotonic() - self._start) / max(self._end - self._start, 1e-9)
        (used,) = self._world.max(used)  # all must take the same steps
        self._progress = min(1.0, self._done + (1 - self._done) * used)
