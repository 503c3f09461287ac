"""Measure memory, and explain out-of-memory errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from unshaken.errors import TrainingError


def host_memory() -> float:
    """Return the bytes of RAM, within a container's limit, or infinity if that is unknown."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def spare_memory(device: torch.device) -> float:
    """Return the bytes that a GPU can still give this process, or infinity on other devices."""
    if device.type != "cuda":
        return float("inf")
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def memory_in_use() -> int:
    """Return this process's resident bytes that no file backs, or 0 if that is unknown."""
    with suppress(ValueError, OSError):
        _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - of_files) * os.sysconf("SC_PAGE_SIZE")
    return 0


def activation_bytes(forward: Callable[[Tensor], Tensor], example: Tensor) -> int:
    """Return the bytes per image that a forward pass saves for its backward pass."""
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
