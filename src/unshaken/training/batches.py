"""Batches on the device. A set that fits lives there, and a larger one is read ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.config import Phase
from unshaken.data import Images, Resize, as_floats
from unshaken.data.augment import FROM_FILES, augmentation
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
    """Class numbers, or a row of probabilities for each image."""
    indices: Tensor
    """Each image's position in the caller's data."""
    share: Shard


class Batches:
    """Serves a set of images in batches, in order or shuffled and augmented."""

    def __init__(
        self,
        images: Images,
        runtime: Runtime,
        dtype: torch.dtype,
        augment: str = "none",
        extra: Images | None = None,
        classes: int | None = None,
    ) -> None:
        """With `classes`, soft labels are served as rows of that width."""
        self.runtime, self.dtype, self.augment = runtime, dtype, augment
        self._sets = sets = [images.packed() if len(images) else images, *filter(None, [extra])]
        self.labels = _labels_of(sets, classes).to(runtime.device)
        self._indices = torch.cat([each.indices for each in sets]).to(runtime.device)
        size = sum(each.bytes_needed for each in sets)
        fits = size and augment != FROM_FILES and size <= _room(runtime.device)
        self._resident = _joined([each.tensor(runtime.device) for each in sets]) if fits else None

    def in_order(self, size: int) -> Iterator[Batch]:
        parts = torch.arange(len(self.labels)).split(size) if len(self.labels) else ()
        for rows, _, pixels in self._fetched((rows, rows) for rows in parts):
            yield self._batch(pixels, rows, SINGLE_PROCESS.shard_of(len(rows)))

    def shuffled(
        self,
        order: tuple[Tensor, Tensor],
        sizes: list[int],
        phase: Phase,
        world: World,
        skip: int = 0,
        overfitting: bool = False,
    ) -> Iterator[Batch]:
        """This process's share of an epoch's batches, after the first `skip` of them."""
        shares = [world.shard_of(size) for size in sizes[skip:]]
        resize = Resize(size=phase.image_size) if phase.image_size else None
        place = "cpu" if self._resident is None else self.runtime.device
        batches = zip(*(each.to(place).split(sizes)[skip:] for each in order), shares, strict=True)
        parts = ((rows[share.rows], draws[share.rows]) for rows, draws, share in batches)
        for share, (rows, draws, pixels) in zip(shares, self._fetched(parts, phase), strict=True):
            pixels = augmentation(self.augment, overfitting)(pixels, draws)
            yield self._batch(resize.batch(pixels) if resize else pixels, rows, share)

    def _batch(self, pixels: Tensor, rows: Tensor, share: Shard) -> Batch:
        images = as_floats(self.runtime.place(pixels), self.dtype)
        return Batch(images, self.labels[rows], self._indices[rows], share)

    def _fetched(
        self, parts: Iterable[tuple[Tensor, Tensor]], phase: Phase | None = None
    ) -> Iterator[list[Tensor]]:
        """Each part's rows, draws and pixels, on the device."""
        device = self.runtime.device
        if self._resident is not None:
            for rows, draws in parts:
                yield [rows := rows.to(device), draws, self._resident.index_select(0, rows)]
            return
        pins = device.type == "cuda"  # an upload from pinned memory does not wait for earlier steps

        def fetch(rows: Tensor, draws: Tensor) -> list[Tensor]:
            tensors = rows, draws, self._read(rows, draws, phase)
            return [t.pin_memory() if pins and t.is_cpu else t for t in tensors]

        for tensors in _read_ahead(parts, fetch):
            yield [tensor.to(device, non_blocking=pins) for tensor in tensors]

    def _read(self, rows: Tensor, draws: Tensor, phase: Phase | None) -> Tensor:
        own, extra = self._sets[0], self._sets[-1]
        if (is_own := rows < len(own)).all():
            return self._read_from(own, rows, draws, phase)
        parts = (own, is_own, 0), (extra, ~is_own, len(own))
        pixels = [
            self._read_from(images, rows[chosen] - first, draws[chosen], phase).cpu()
            for images, chosen, first in parts
            if chosen.any()
        ]
        return _joined(pixels)[(~is_own).argsort(stable=True).argsort()]

    def _read_from(
        self, images: Images, rows: Tensor, draws: Tensor, phase: Phase | None
    ) -> Tensor:
        if phase is None or self.augment != FROM_FILES:
            return images.read(rows)
        if not isinstance(pictures := images.pixels, Pictures):  # only extra images may be arrays
            return Resize(size=phase.image_size or images.shape[1:]).batch(images.read(rows))
        target = pictures.resize.but(size=phase.image_size or pictures.resize.size)
        return pictures.crops(images.positions[rows], draws, target, phase.shrink)


def _joined(parts: list[Tensor]) -> Tensor:
    """Bytes stay bytes, unless they meet floats."""
    if len({part.dtype for part in parts}) > 1:
        parts = [*map(as_floats, parts)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _labels_of(sets: list[Images], classes: int | None) -> Tensor:
    if not classes or all(each.soft_labels is None for each in sets):
        return torch.cat([each.labels for each in sets])
    rows = (F.one_hot(s.labels).float() if s.soft_labels is None else s.soft_labels for s in sets)
    return torch.cat([F.pad(each, (0, classes - each.shape[1])) for each in rows])


def _read_ahead(
    parts: Iterable[tuple[Tensor, Tensor]], fetch: Callable[[Tensor, Tensor], list[Tensor]]
) -> Iterator[list[Tensor]]:
    with ThreadPoolExecutor(1) as reader:
        waiting = (reader.submit(fetch, *part) for part in parts)
        ahead = deque(job for _, job in zip(range(READ_AHEAD), waiting, strict=False))
        for job in waiting:
            ahead.append(job)
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _room(device: torch.device) -> float:
    return RESIDENT_SHARE * spare_memory(device) if device.type == "cuda" else RESIDENT_BYTES
