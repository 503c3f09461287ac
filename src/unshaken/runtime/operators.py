"""Watch PyTorch's operators as they are dispatched, which shows even those inside TorchScript."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """A subclass sees each operator below autograd, so its own arithmetic leaves no graph."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's way would import the compiler, which takes a second

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter the mode, and switch off whatever would fuse operators out of its sight."""
        may_compile = "torch._dynamo" in sys.modules
        eager = torch.compiler.set_stance("force_eager") if may_compile else nullcontext()
        with eager, optimized_execution(False), self:
            yield


@cache
def operator_name(operator: Any) -> tuple[str, bool]:
    """Return a name such as "relu", and whether this form overwrites its first argument."""
    name: str = operator.__name__.partition(".")[0]
    return name.strip("_"), name.endswith("_")


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
