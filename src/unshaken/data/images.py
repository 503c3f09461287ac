"""`Images`, the container for a validated split, and the stores that hold its pixels."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from unshaken.data.image_buffer import ImageBuffer
from unshaken.data.sampling import in_proportion
from unshaken.errors import InputError

BLOCK_VALUES = 2**21  # pixels handled at once when going through a whole set

Rows = slice | Tensor


class Store(Protocol):
    """A store holds NCHW pixels, as bytes or as floats in [0, 1]. A tensor is the simplest one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: Rows, /) -> Tensor: ...


@runtime_checkable
class Files(Protocol):
    """This kind of store has one file per image."""

    paths: list[str]

    def hashes(self) -> list[bytes]: ...

    def fingerprints(self) -> Tensor: ...


def block_size(image_shape: tuple[int, ...]) -> int:
    return max(1, BLOCK_VALUES // max(1, math.prod(image_shape)))


def as_floats(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the pixels as a new float tensor in [0, 1]."""
    if pixels.dtype == torch.uint8:
        # Given a number, CUDA multiplies by its reciprocal, which rounds otherwise than a CPU.
        return pixels.to(dtype).div_(torch.full((), 255, dtype=dtype, device=pixels.device))
    return pixels.to(dtype).clamp(0, 1)  # rounding errors pass the range check


def fingerprint(content: Any) -> int:
    """Hash a file's bytes, or a contiguous channels-first image, to a 64-bit integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def _fingerprints(blocks: Iterator[Tensor]) -> Tensor:
    found: list[int] = []
    for block in blocks:
        levels = block if block.dtype == torch.uint8 else (as_floats(block) * 255).round().byte()
        found += map(fingerprint, levels.cpu().contiguous().numpy())
    return torch.tensor(found, dtype=torch.int64)


def _as_bytes(pixels: Tensor) -> Tensor | None:
    """Convert the pixels to uint8, or return None if that would change a value."""
    if pixels.dtype == torch.uint8:
        return pixels
    levels = as_floats(pixels).mul_(255).round_().byte()
    return levels if torch.equal(as_floats(levels, pixels.dtype), pixels) else None


@dataclass(frozen=True)
class Images:
    """Validated images with their labels. The pixels may be in memory, on disk or in files."""

    pixels: Store
    labels: Tensor
    class_names: tuple[str, ...] | None = None
    """The names are indexed by label."""
    rows: Tensor | None = None
    """For a subset, this gives each image's row in `pixels`."""
    index: Tensor | None = None
    """This gives each image's row in the caller's data, if that is not its position here."""
    soft_labels: Tensor | None = None
    """A row of probabilities for each image, if it has more than a label. Training fits these."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    @property
    def classes(self) -> int:
        soft = 0 if self.soft_labels is None else self.soft_labels.shape[1]
        return max(len(self.class_names or ()), soft, int(self.labels.max()) + 1)

    @property
    def bytes_needed(self) -> int:
        return len(self) * math.prod(self.shape) * self.pixels.dtype.itemsize

    @property
    def positions(self) -> Tensor:
        return torch.arange(len(self)) if self.rows is None else self.rows

    @property
    def indices(self) -> Tensor:
        return torch.arange(len(self)) if self.index is None else self.index

    @property
    def paths(self) -> list[str] | None:
        if not isinstance(self.pixels, Files):
            return None
        return [self.pixels.paths[row] for row in self.positions.tolist()]

    @property
    def file_hashes(self) -> list[bytes]:
        if not isinstance(self.pixels, Files):
            return []
        hashes = self.pixels.hashes()
        return [hashes[row] for row in self.positions.tolist()]

    def read(self, rows: Rows) -> Tensor:
        return self.pixels[rows if self.rows is None else self.rows[rows]]

    def blocks(self) -> Iterator[Tensor]:
        size = block_size(self.shape)
        return (self.read(slice(start, start + size)) for start in range(0, len(self), size))

    def tensor(self, device: torch.device | None = None) -> Tensor:
        if isinstance(self.pixels, Tensor):
            return self.read(slice(None)).to(device)
        whole = torch.empty(len(self), *self.shape, dtype=self.pixels.dtype, device=device)
        for part, block in zip(whole.split(block_size(self.shape)), self.blocks(), strict=True):
            part.copy_(block)
        return whole

    def select(self, rows: Rows) -> "Images":
        """Return a subset without copying any pixels."""
        labels, index = self.labels[rows], self.indices[rows]
        soft = None if self.soft_labels is None else self.soft_labels[rows]
        return replace(
            self, labels=labels, rows=self.positions[rows], index=index, soft_labels=soft
        )

    def limited(self, count: int | None) -> "Images":
        """Return at most `count` of the images, keeping the class proportions."""
        if count is None or count >= len(self):
            return self
        return self.select(in_proportion(self.labels, count))

    def packed(self) -> "Images":
        """Store the pixels as uint8, unless that would change one."""
        if self.pixels.dtype == torch.uint8:
            return self
        blocks: list[Tensor] | ImageBuffer = []
        if not isinstance(self.pixels, Tensor):
            blocks = ImageBuffer(self.shape, torch.uint8)
        for block in map(_as_bytes, self.blocks()):
            if block is None:
                return self
            blocks.append(block)
        pixels = torch.cat(blocks) if isinstance(blocks, list) else blocks
        return replace(self, pixels=pixels, rows=None)

    def digest(self) -> str:
        """Return a SHA-256 of the labels and pixels that does not depend on how they are stored.

        Files count by their bytes, because decoders round differently from release to release.
        """
        digest = hashlib.sha256(repr(self.shape).encode() + self.labels.numpy().tobytes())
        if self.soft_labels is not None:
            digest.update(self.soft_labels.numpy().tobytes())
        if hashes := self.file_hashes:
            digest.update(b"".join(hashes))
        for block in () if hashes else self._unresized().blocks():
            levels = _as_bytes(block)
            digest.update((as_floats(block) if levels is None else levels).cpu().numpy().tobytes())
        return digest.hexdigest()

    def fingerprints(self) -> Tensor:
        """Return a row of hashes per image, one for each form in which a model may have seen it.

        The first is of the pixels that the model receives. Any others are of the pixels before
        resizing, and of the file.
        """
        if isinstance(self.pixels, Files):
            return self.pixels.fingerprints()[self.positions]
        forms = [self] if (unresized := self._unresized()) is self else [self, unresized]
        return torch.stack([_fingerprints(form.blocks()) for form in forms], 1)

    def _unresized(self) -> "Images":
        original = getattr(self.pixels, "original", None)
        return self if original is None else original.select(self.positions)

    def check_labels(self, classes: int, owner: str = "the model") -> None:
        if (highest := int(self.labels.max())) >= classes:
            raise InputError(
                f"Label {highest} (image {int(self.labels.argmax())}) is past the last class: "
                f"{owner} has {classes} classes, numbered 0 to {classes - 1}. "
                "Number the labels from 0, or use a model with more outputs."
            )
        if self.soft_labels is not None and self.soft_labels.shape[1] > classes:
            raise InputError(
                f"The labels are probabilities of {self.soft_labels.shape[1]} classes, and {owner} "
                f"has {classes}. Use a model with more outputs."
            )
