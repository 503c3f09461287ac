"""Ways to follow a run from outside: callbacks, and TensorBoard."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import nn


@dataclass(frozen=True)
class Epoch:
    """What a callback receives, once the epoch is validated and saved."""

    metrics: dict[str, float]
    """The epoch's row of metrics.csv."""
    model: nn.Module
    """A copy of the latest weights, averaged if the method averages, in eval mode."""
    folder: Path | None
    """The run's folder, if it has one."""


Callback = Callable[[Epoch], object]


@contextmanager
def tensorboard(
    folder: Path, history: Sequence[dict[str, float]]
) -> Iterator[Callable[[dict[str, float]], None]]:
    """Starts afresh from `history`, so that a resumed run shows each epoch exactly once."""
    from torch.utils.tensorboard import SummaryWriter

    def write(row: dict[str, float]) -> None:
        for name, value in row.items():
            writer.add_scalar(name, value, row["epoch"])
        writer.flush()

    shutil.rmtree(folder / "tensorboard", ignore_errors=True)
    with SummaryWriter(str(folder / "tensorboard")) as writer:
        for row in history:
            write(row)
        yield write
