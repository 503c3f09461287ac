"""Make a model's own gradient checkpointing invisible to attacks.

A checkpointed block runs again during the backward pass, where nothing intercepts its calls. It
would then save other tensors than in the forward pass, and the gradient would be silently wrong.
The re-entrant form also refuses `torch.autograd.grad`. PyTorch has no hook for either, so two of
its classes are replaced for the length of a forward pass.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint


class Interceptor(TorchFunctionMode):
    """An interceptor sees each PyTorch call of a forward pass, and of its recomputation."""


@contextmanager
def faithful_recomputation() -> Iterator[None]:
    module: Any = checkpoint
    before = module._CheckpointFrame, module.CheckpointFunction
    module._CheckpointFrame, module.CheckpointFunction = _InterceptedFrame, _NotReentrant
    try:
        yield
    finally:
        module._CheckpointFrame, module.CheckpointFunction = before


class _InterceptedFrame(checkpoint._CheckpointFrame):
    def __init__(self, recompute: Callable[..., None], *rest: Any, **options: Any) -> None:
        interceptors = _active_interceptors()

        def intercepted(*args: Any) -> None:
            with faithful_recomputation(), ExitStack() as stack:  # blocks may be nested
                for interceptor in interceptors:
                    if interceptor not in _active_interceptors():
                        stack.enter_context(interceptor)
                recompute(*args)

        super().__init__(intercepted, *rest, **options)


class _NotReentrant:
    @staticmethod
    def apply(block: Callable[..., Any], keeps_randomness: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(
            block, *args, use_reentrant=False, preserve_rng_state=keeps_randomness
        )


def _active_interceptors() -> list[Interceptor]:
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, Interceptor)]
