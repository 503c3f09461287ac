"""Turn off TensorFloat-32 and other reduced-precision modes of float32 kernels."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

COARSE = ("tf32", "bf16")


@contextmanager
def full_precision() -> Iterator[None]:
    """By default a GPU's convolutions round their inputs to ten bits, and other kernels can too.

    PyTorch has two sets of switches. The older also moves the newer, and cannot be read while they
    disagree, so it goes first.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    newer = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    older: list[tuple[Callable[[], Any], Callable[[Any], None], object]] = [
        (lambda: cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32"), False),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    ]
    with ExitStack() as undo:
        for kind in newer:
            undo.callback(_set, kind, kind.fp32_precision)
        for read, write, exact in older:
            with suppress(RuntimeError):
                if (before := read()) != exact:
                    write(exact)
                    undo.callback(write, before)
        for kind in newer:
            if kind.fp32_precision in COARSE:
                kind.fp32_precision = "ieee"
        yield


def _set(kind: Any, precision: str) -> None:
    if kind.fp32_precision != precision:
        kind.fp32_precision = precision
