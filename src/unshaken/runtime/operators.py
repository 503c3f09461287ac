"""Watch PyTorch's operators as they are dispatched, which shows even those inside TorchScript."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack


class OperatorMode(TorchDispatchMode):
    """A subclass sees each operator below autograd, so its own arithmetic leaves no graph."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's way would import the compiler, which takes a second

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond has to be compiled, even in a model that is not

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter the mode. TorchScript would otherwise fuse operators out of its sight."""
        with optimized_execution(False), self:
            yield


def is_watched() -> bool:
    return any(isinstance(mode, OperatorMode) for mode in _get_current_dispatch_mode_stack())


def in_sight(model: nn.Module) -> AbstractContextManager[object]:
    """While an `OperatorMode` watches, run a compiled model as it was written."""
    if is_watched() and "torch._dynamo" in sys.modules and any(map(_is_compiled, model.modules())):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def _is_compiled(layer: nn.Module) -> bool:
    in_place = getattr(layer, "_compiled_call_impl", None) is not None
    return in_place or hasattr(getattr(layer, "forward", None), "_torchdynamo_orig_callable")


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
