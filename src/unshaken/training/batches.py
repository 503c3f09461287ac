"""Batches on the device. A set that fits lives there, and a larger one is read ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from unshaken.config import Phase
from unshaken.data import Images, Resize, as_floats
from unshaken.data.augment import DRAWS, FROM_FILES, augmentation
from unshaken.data.picture_files import Pictures
from unshaken.distributed import SINGLE_PROCESS, Shard, World
from unshaken.runtime import Runtime
from unshaken.runtime.memory import spare_memory

RESIDENT_BYTES = 2**28  # on a CPU, where the system's file cache serves a larger set as quickly
RESIDENT_SHARE = 0.25  # of a GPU's free memory
READ_AHEAD = 3


class Batch(NamedTuple):
    images: Tensor
    """Their pixels are in [0, 1]."""
    labels: Tensor
    indices: Tensor
    """Each image's position in the caller's data."""
    share: Shard


def batch_sizes(count: int, size: int) -> list[int]:
    whole, rest = divmod(count, size)
    sizes = [size] * whole + [rest] * (rest > 0)
    if rest == 1 and whole:  # BatchNorm cannot train on one image, so it joins the batch before
        sizes[-2:] = [size + 1]
    return sizes


class Batches:
    """Serves a set of images in batches, in order or shuffled and augmented."""

    def __init__(
        self, images: Images, runtime: Runtime, dtype: torch.dtype, augment: str = "none"
    ) -> None:
        self.runtime, self.dtype, self.augment = runtime, dtype, augment
        self.images = images = images.packed() if len(images) else images
        self.labels = images.labels.to(runtime.device)
        self._indices = images.indices.to(runtime.device)
        fits = (
            len(images) and augment != FROM_FILES and images.bytes_needed <= _room(runtime.device)
        )
        self._resident = images.tensor(runtime.device) if fits else None

    def in_order(self, size: int) -> Iterator[Batch]:
        parts = torch.arange(len(self.labels)).split(size) if len(self.labels) else ()
        for rows, pixels in self._fetched(parts, self.images.read):
            yield self._batch(pixels, rows, SINGLE_PROCESS.shard_of(len(rows)))

    def shuffled(
        self, seed: int, phase: Phase, world: World, skip: int = 0, overfitting: bool = False
    ) -> Iterator[Batch]:
        """This process's share of an epoch's batches, after the first `skip` of them.

        Order and augmentation follow from the seed alone, whatever the number of processes.
        """
        chance, count = torch.Generator().manual_seed(seed), len(self.labels)
        order = torch.randperm(count, generator=chance)
        draws = torch.rand(count, DRAWS, generator=chance)
        sizes = batch_sizes(count, phase.batch_size or count)
        shares = [world.shard_of(size) for size in sizes[skip:]]
        resize = Resize(size=phase.image_size) if phase.image_size else None

        def read(rows: Tensor) -> Tensor:
            if self.augment != FROM_FILES:
                return self.images.read(rows)
            pictures = self.images.pixels
            assert isinstance(pictures, Pictures)  # other data is refused
            target = pictures.resize.but(size=phase.image_size or pictures.resize.size)
            return pictures.crops(self.images.positions[rows], draws[rows], target, phase.shrink)

        if self._resident is not None:
            order = order.to(self.runtime.device)
        parts = (rows[s.rows] for rows, s in zip(order.split(sizes)[skip:], shares, strict=True))
        draws_on_device = draws.to(self.runtime.device)
        for share, (rows, pixels) in zip(shares, self._fetched(parts, read), strict=True):
            pixels = augmentation(self.augment, overfitting)(pixels, draws_on_device[rows])
            yield self._batch(resize.batch(pixels) if resize else pixels, rows, share)

    def _batch(self, pixels: Tensor, rows: Tensor, share: Shard) -> Batch:
        images = as_floats(self.runtime.place(pixels), self.dtype)
        return Batch(images, self.labels[rows], self._indices[rows], share)

    def _fetched(
        self, parts: Iterable[Tensor], read: Callable[[Tensor], Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part's rows and pixels, on the device."""
        device = self.runtime.device
        if self._resident is not None:
            for rows in parts:
                yield (rows := rows.to(device)), self._resident.index_select(0, rows)
            return
        pins = device.type == "cuda"  # an upload from pinned memory does not wait for earlier steps

        def fetch(rows: Tensor) -> list[Tensor]:
            return [t.pin_memory() if pins and t.is_cpu else t for t in (rows, read(rows))]

        for rows, pixels in _read_ahead(parts, fetch):
            yield rows.to(device, non_blocking=pins), pixels.to(device, non_blocking=pins)


def _read_ahead(
    parts: Iterable[Tensor], fetch: Callable[[Tensor], list[Tensor]]
) -> Iterator[list[Tensor]]:
    with ThreadPoolExecutor(1) as reader:
        waiting = (reader.submit(fetch, rows) for rows in parts)
        ahead = deque(job for _, job in zip(range(READ_AHEAD), waiting, strict=False))
        for job in waiting:
            ahead.append(job)
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _room(device: torch.device) -> float:
    return RESIDENT_SHARE * spare_memory(device) if device.type == "cuda" else RESIDENT_BYTES
