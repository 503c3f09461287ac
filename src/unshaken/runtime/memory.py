"""How much memory there is, and what to say when it runs out."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from unshaken.errors import TrainingError


def host_memory() -> float:
    """In bytes, within a container's limit. Infinite where the system does not tell."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def spare_memory(device: torch.device) -> float:
    """The bytes that a card can still give this process. Infinite on any other device."""
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_in_use() -> int:
    """The bytes that this process holds and the system cannot take back, where it tells."""
    with suppress(ValueError, OSError):
        _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def activation_bytes(forward: Callable[[Tensor], Tensor], example: Tensor) -> int:
    """Per image, what a pass keeps for its backward pass."""
    return sum(_activations(forward, example))


def largest_activation(forward: Callable[[Tensor], Tensor], example: Tensor) -> int:
    return max(_activations(forward, example), default=0)


def _activations(forward: Callable[[Tensor], Tensor], example: Tensor) -> list[int]:
    sizes = []
    for count in 2, 4:  # the difference leaves out the weights
        kept: dict[int, Tensor] = {}

        def note(tensor: Tensor, kept: dict[int, Tensor] = kept) -> Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor = tensor.detach()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            forward(example[:1].repeat(count, 1, 1, 1).requires_grad_())
        sizes.append([tensor.untyped_storage().nbytes() for tensor in kept.values()])
    return [(four - two) // 2 for two, four in zip_longest(*sizes, fillvalue=0)]


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or (type(error) is RuntimeError and any(sign in str(error) for sign in signs))


@contextmanager
def advising_on_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(f"Out of memory. {advice}") from None
