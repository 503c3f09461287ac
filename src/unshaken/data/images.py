"""Labelled images that have passed every check."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from unshaken.data.spool import Spool
from unshaken.errors import InputError

BLOCK_VALUES = 2**21  # pixels handled at once when going through a whole set


def block_size(image_shape: tuple[int, ...]) -> int:
    return max(1, BLOCK_VALUES // max(1, math.prod(image_shape)))


def as_floats(pixels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """A new tensor of pixels in [0, 1]."""
    if pixels.dtype == torch.uint8:
        return pixels.to(dtype).div_(255)
    return pixels.to(dtype).clamp(0, 1)  # rounding errors pass the range check


def _as_bytes(pixels: Tensor) -> Tensor | None:
    """The same pixels in a quarter of the space, if no value changes."""
    if pixels.dtype == torch.uint8:
        return pixels
    levels = as_floats(pixels).mul_(255).round_().byte()
    return levels if torch.equal(as_floats(levels, pixels.dtype), pixels) else None


@dataclass(frozen=True)
class Images:
    pixels: Tensor | Spool
    """Count x channels x height x width: bytes, or floats in [0, 1]."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image."""
        return tuple(self.pixels.shape[1:])

    def blocks(self) -> Iterator[Tensor]:
        size = block_size(self.shape)
        for start in range(0, len(self), size):
            yield self.pixels[start : min(start + size, len(self))]

    def first(self, count: int) -> "Images":
        pixels = self.pixels if isinstance(self.pixels, Spool) else self.pixels[:count]
        return Images(pixels, self.labels[:count])

    def tensor(self) -> Tensor:
        return self.pixels.tensor()[: len(self)] if isinstance(self.pixels, Spool) else self.pixels

    def select(self, rows: Tensor) -> "Images":
        pixels = self.tensor()
        return Images(pixels[rows.to(pixels.device)], self.labels[rows])

    def packed(self) -> "Images":
        """As bytes, unless that would change a pixel."""
        if self.pixels.dtype == torch.uint8:
            return self
        blocks = []
        for block in map(_as_bytes, self.blocks()):
            if block is None:
                return self
            blocks.append(block)
        return Images(torch.cat(blocks), self.labels)

    def digest(self) -> str:
        """SHA-256 of the labels and pixels, whichever way they were stored."""
        digest = hashlib.sha256(repr(self.shape).encode() + self.labels.numpy().tobytes())
        for block in self.blocks():
            levels = _as_bytes(block)
            digest.update((as_floats(block) if levels is None else levels).cpu().numpy().tobytes())
        return digest.hexdigest()

    def check_labels(self, classes: int, owner: str = "the model") -> None:
        if (highest := int(self.labels.max())) >= classes:
            raise InputError(
                f"Label {highest} (image {int(self.labels.argmax())}) is past the last class: "
                f"{owner} has {classes} classes, numbered 0 to {classes - 1}. "
                "Number the labels from 0, or use a model with more outputs."
            )
