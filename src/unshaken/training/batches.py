"""Batches from a set that lives on the device, as bytes where that loses nothing."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from unshaken.data import Images, as_floats
from unshaken.runtime import Runtime

Batch = tuple[Tensor, Tensor, Tensor]
"""Images in [0, 1], their labels, and their positions in the set."""


class Batches:
    def __init__(self, images: Images, size: int, runtime: Runtime, dtype: torch.dtype) -> None:
        self.pixels = images.packed().tensor().to(runtime.device)
        self.labels = images.labels.to(runtime.device)
        self.runtime = runtime
        self.dtype = dtype
        whole, rest = divmod(len(images), size)
        self.sizes = [size] * whole + [rest] * (rest > 0)
        if rest == 1 and whole:  # BatchNorm cannot train on one image, so it joins the batch before
            self.sizes[-2:] = [size + 1]

    def __len__(self) -> int:
        return len(self.sizes)

    def in_order(self) -> Iterator[Batch]:
        return self._serve(torch.arange(len(self.labels)), lambda pixels: pixels)

    def shuffled(self, augment: Callable[[Tensor], Tensor]) -> Iterator[Batch]:
        return self._serve(torch.randperm(len(self.labels)), augment)

    def _serve(self, order: Tensor, augment: Callable[[Tensor], Tensor]) -> Iterator[Batch]:
        for index in order.to(self.runtime.device).split(self.sizes):
            pixels = self.runtime.place(augment(self.pixels.index_select(0, index)))
            yield as_floats(pixels, self.dtype), self.labels[index], index
