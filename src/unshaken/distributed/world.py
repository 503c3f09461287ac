"""Communicate between the processes of a job. A single process sends nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from unshaken.errors import InputError, TrainingError, first_line
from unshaken.runtime.hardware import pick_device

T = TypeVar("T")


class LostContactError(TrainingError):
    """Another process has ended or stopped responding."""


@dataclass(frozen=True)
class World:
    """A world is the processes of a job, as seen by one, with their collective operations."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    _step_group: Any = None
    _slow_group: Any = None

    @property
    def is_leader(self) -> bool:
        """The leader alone writes and reports."""
        return self.rank == 0

    def device(self, name: str | torch.device) -> torch.device:
        """Resolve the device. With several processes, each takes the GPU of its local rank."""
        on_gpus = str(name).startswith("cuda") or (name == "auto" and torch.cuda.is_available())
        if self.size == 1 or not on_gpus:
            return pick_device(name)
        torch.cuda.set_device(device := pick_device(f"cuda:{self.local_rank}"))
        return device

    def part_of(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def shard_of(self, batch_size: int) -> "Shard":
        takers = max(1, min(self.size, batch_size // 2))  # BatchNorm needs two images
        if self.rank >= takers:
            return Shard(self, 0, 0, batch_size)
        start, stop = (batch_size * rank // takers for rank in (self.rank, self.rank + 1))
        return Shard(self, start, stop - start, batch_size)

    def all_gather(self, value: T) -> list[T]:
        """Return every process's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with in_contact():
                dist.all_gather_object(values, value, self._slow_group)
        return values

    def on_rank(self, rank: int, action: Callable[[], T]) -> T:
        """Run `action` on one process. Every process gets its result, or raises its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == rank:
            try:
                outcome[0] = action()
            except (InputError, TrainingError, OSError) as error:
                outcome[1] = error
        with in_contact():
            dist.broadcast_object_list(outcome, rank, self._slow_group)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def on_leader(self, action: Callable[[], T]) -> T:
        return self.on_rank(0, action)

    def to_leader(self, rank: int, value: T) -> T:
        """Send `value` from process `rank` to the leader. Only those two take part."""
        message = [value]
        with in_contact():
            if rank and self.is_leader:
                dist.recv_object_list(message, rank, self._slow_group)
            elif rank and self.rank == rank:
                dist.send_object_list(message, 0, self._slow_group)
        return message[0]

    def max(self, *values: float) -> Sequence[float]:
        """Return each value's maximum over the processes. This is cheap enough for every step."""
        if self.size == 1:
            return values
        joint = torch.tensor(values, dtype=torch.float64)
        with in_contact():
            dist.all_reduce(joint, dist.ReduceOp.MAX, self._step_group)
        return joint.tolist()

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the processes, in place."""
        if self.size > 1:
            with in_contact():
                dist.all_reduce(tensor, group=self._step_group)
        return tensor


@dataclass(frozen=True)
class Shard:
    """A shard is one process's rows of a batch.

    A batch may be too short for every process to get rows. A process without any then runs on
    borrowed ones with weight zero, so that it still takes part in every collective operation.
    """

    world: World
    start: int
    count: int
    total: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + (self.count or 2))

    @property
    def weight(self) -> float:
        return self.count / self.total

    def in_whole_groups(self, size: int) -> bool:
        return self.world.size == 1 or self.total % (size * self.world.size) == 0

    @torch.no_grad()
    def average(self, tensors: Sequence[Tensor]) -> None:
        """Turn means over this shard into means over the batch, in place and in one message."""
        if self.world.size == 1:
            return
        joint = torch.cat([tensor.flatten() for tensor in tensors])
        self.world.add_up(joint.mul_(self.weight))
        for tensor, part in zip(tensors, joint.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    def gather(self, values: Tensor) -> Tensor:
        """Gather the whole batch. Gradient reaches our own rows, scaled for `average` to undo."""
        if self.world.size == 1:
            return values
        own, stop = values[: self.count], self.start + self.count
        whole = values.new_zeros(self.total, *values.shape[1:])
        whole[self.start : stop] = own.detach()
        self.world.add_up(whole)
        if not values.requires_grad:
            return whole
        live = own.detach() + (own - own.detach()) / (self.weight or 1)
        return torch.cat([whole[: self.start], live, whole[stop:]])


SINGLE_PROCESS = World()


@contextmanager
def in_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LostContactError(
            f"Lost contact with another process ({first_line(error).rpartition('] ')[2][:120]})."
        ) from None
