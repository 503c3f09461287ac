"""Record a step's kernels once and replay them, so that the host no longer launches each one.

A recorded graph freezes every Python value that the step read. So the step reads changing values
through `HostValues`: a number becomes a device scalar, and a branch a condition for replaying.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from unshaken.acceleration.snapshot import Snapshot, check_alike, gap
from unshaken.runtime.fused import Scalar

T = TypeVar("T")

MOST_SCALARS = 256
USES_BEFORE_RECORDING = 3  # lazily made state must exist by then, and a rare step is not worth it
USES_BEFORE_RECHECKING = 64  # by then, a Python value that the recording froze has moved on
USES_BETWEEN_CHECKS = 512
TOLERANCE = 0.1


@dataclass
class HostValues:
    """A step reads numbers and branch conditions through this, so a replay can update them."""

    scalars: Tensor | None = None
    """This device tensor holds the numbers. Without it, they stay Python floats."""
    sets_at_once: bool = False
    """A trial run fills each scalar as it is read. A recording would freeze that value."""
    _reads: list[Callable[[], float]] = field(default_factory=list)
    _branches: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)

    def value(self, read: Callable[[], float]) -> Scalar:
        if self.scalars is None:
            return read()
        self._reads.append(read)
        if self.sets_at_once:  # a tensor of its own, or autograd would see earlier ones change
            return self.scalars.new_full((), read())
        return self.scalars[len(self._reads) - 1]

    def branch(self, read: Callable[[], T]) -> T:
        self._branches.append((read, taken := read()))
        return taken

    def applies(self) -> bool:
        return all(read() == taken for read, taken in self._branches)

    def set_scalars(self) -> None:
        assert self.scalars is not None
        values = torch.tensor([read() for read in self._reads], dtype=self.scalars.dtype)
        self.scalars[: len(values)].copy_(values, non_blocking=True)


def _is_due(uses: int) -> bool:
    """Decide when to compare a replay with a plain step, since a model may change behaviour."""
    first_checks = USES_BEFORE_RECORDING, USES_BEFORE_RECHECKING
    return uses in first_checks or uses % USES_BETWEEN_CHECKS == 0


def _scalars(like: Tensor) -> Tensor:
    return like.new_zeros(MOST_SCALARS)


class Recorder(Protocol):
    """A recorder captures the kernels of a step on one kind of device."""

    def trial_run(self) -> AbstractContextManager[object]:
        """Return the context for a plain run just before a recording."""

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Return the work's outputs, and a function that recomputes them in the same memory."""


@dataclass
class _Variant(Generic[T]):
    shapes: list[torch.Size]
    host_values: HostValues
    uses: int = 0
    replay: Callable[[Sequence[Tensor]], T] | None = None


class Replayer(Generic[T]):
    """This runs `step`, from a recorded graph where one applies. `state` lists what it changes."""

    def __init__(
        self,
        step: Callable[..., T],
        state: Callable[[], list[Tensor]],
        recorder: Recorder,
        on_failure: Callable[[Exception], None],
    ) -> None:
        self._step, self._state, self._on_failure = step, state, on_failure
        self._recorder: Recorder | None = recorder
        self._variants: list[_Variant[T]] = []
        self.replays = 0

    @property
    def has_recordings(self) -> bool:
        return any(variant.replay for variant in self._variants)

    def __call__(self, *inputs: Tensor) -> T:
        """The outputs of a replay last only until the next call."""
        shapes = [tensor.shape for tensor in inputs]
        known = (
            each for each in self._variants if each.shapes == shapes and each.host_values.applies()
        )
        if (variant := next(known, None)) is None:
            self._variants.append(variant := _Variant(shapes, HostValues()))
            return self._step(variant.host_values, *inputs)
        variant.uses += 1
        if self._recorder and _is_due(variant.uses):
            self._verify(variant, self._recorder, inputs)
        if variant.replay is None:
            return self._step(HostValues(), *inputs)
        self.replays += 1
        return variant.replay(inputs)

    def _verify(self, variant: _Variant[T], recorder: Recorder, inputs: Sequence[Tensor]) -> None:
        """Record if needed, and keep replaying only if a replay matches a plain step."""
        before, plain = Snapshot(self._state, inputs[0].device), []
        try:
            for _ in range(2):  # some kernels add in any order, so even plain steps differ
                with recorder.trial_run():  # device scalars round as in a replay
                    self._step(HostValues(_scalars(inputs[0]), sets_at_once=True), *inputs)
                plain.append(before.changes())
                before.restore()
            variant.replay = variant.replay or self._recorded(recorder, inputs)
            before.restore()
            variant.replay(inputs)
            for found, expected, again in zip(before.changes(), *plain, strict=True):
                check_alike(
                    found, expected, "a replayed step", TOLERANCE + 1.5 * gap(again, expected)
                )
        except Exception as error:  # whatever a model does that cannot be recorded
            for each in self._variants:
                each.replay = None
            self._recorder = None
            self._on_failure(error)
        finally:
            before.restore()

    def _recorded(
        self, recorder: Recorder, inputs: Sequence[Tensor]
    ) -> Callable[[Sequence[Tensor]], T]:
        host_values = HostValues(_scalars(inputs[0]))
        slots = [tensor.clone() for tensor in inputs]
        outputs, run_again = recorder.record(lambda: self._step(host_values, *slots))

        def replay(given: Sequence[Tensor]) -> T:
            for slot, tensor in zip(slots, given, strict=True):
                slot.copy_(tensor)
            host_values.set_scalars()
            run_again()
            return outputs

        return replay
