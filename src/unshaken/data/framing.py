"""How an image of any size becomes a model's input: a resize, then a crop of the centre."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BeforeValidator, Field
from torch import Tensor

from unshaken.data.images import MAX_SIDE, Images, Rows, as_floats
from unshaken.errors import InputError
from unshaken.settings import Count, Settings, Share

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


def _parse_size(size: Any) -> Any:
    sides = re.split(r"\s*[x×,]\s*", size.strip().lower()) if isinstance(size, str) else size
    sides = [str(side) for side in (sides if isinstance(sides, list | tuple) else [sides])]
    if len(sides) not in (1, 2) or not all(side.isdecimal() and int(side) for side in sides):
        raise InputError(f"write a side, such as 224, or HEIGHTxWIDTH, not {size!r}.")
    height, width = int(sides[0]), int(sides[-1])
    if max(height, width) > MAX_SIDE:
        raise InputError(f"{max(height, width)} is over the limit of {MAX_SIDE} pixels.")
    return height if height == width else (height, width)


ImageSize = Annotated[int | tuple[int, int], BeforeValidator(_parse_size)]
"""The side of a square, or height and width."""


class Framing(Settings):
    """An image that has the right size already is left as it is."""

    size: ImageSize
    channels: Count | None = None
    kept: Annotated[Share, Field(ge=0.1)] = 1.0
    """The share of the shorter side that the crop keeps."""
    stretch: bool = False
    """Resize both sides to fit, and crop nothing."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"

    @property
    def sides(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def __str__(self) -> str:
        how = "stretched" if self.stretch else "resized and cropped"
        return f"{how} to {self.sides[0]} x {self.sides[1]}"

    def picture(self, picture: Image.Image, box: Box | None = None) -> Tensor:
        """Bytes, channels first, from an L or RGB picture. `box` replaces the centre crop."""
        height, width = self.sides
        if box is None and picture.size != (width, height):
            (rows, columns), (top, left) = self._plan(picture.height, picture.width)
            x, y = picture.width / columns, picture.height / rows
            right, bottom = (left + width) * x, (top + height) * y
            box = (left * x, top * y, min(right, picture.width), min(bottom, picture.height))
        if box:
            resampling = Image.Resampling[self.interpolation.upper()]
            picture = picture.resize((width, height), resampling, box)
        pixels = np.array(picture.convert("L" if self.channels == 1 else "RGB"))
        return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1))

    def batch(self, pixels: Tensor) -> Tensor:
        """The same for a batch of bytes or floats, which keeps its type."""
        height, width = self.sides
        if pixels.shape[2:] != self.sides:
            resized, (top, left) = self._plan(*pixels.shape[2:])
            modes = {"nearest": "nearest-exact", "lanczos": "bicubic"}
            mode, smooth = modes.get(self.interpolation), self.interpolation != "nearest"
            floats = F.interpolate(
                as_floats(pixels), resized, mode=mode or self.interpolation, antialias=smooth
            )
            floats = floats[:, :, top : top + height, left : left + width].clamp(0, 1)
            pixels = (floats if pixels.is_floating_point() else (floats * 255).round()).to(pixels)
        return pixels.expand(-1, self.channels or 1, -1, -1) if pixels.shape[1] == 1 else pixels

    def lazily(self, images: Images) -> Images:
        """The images, framed as they are read."""
        if self.batch(images.read(slice(1))).shape[1:] == images.shape:
            return images
        return replace(images, pixels=_Framed(images.packed(), self), rows=None)

    def _plan(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size after resizing, and the crop's corner, rounded as torchvision rounds them."""
        if self.stretch:
            return self.sides, (0, 0)
        least = [int(side / self.kept + 1e-6) for side in self.sides]
        scale = max(least[0] / height, least[1] / width)
        rows, columns = int(height * scale + 1e-6), int(width * scale + 1e-6)
        return (rows, columns), (
            round((rows - self.sides[0]) / 2),
            round((columns - self.sides[1]) / 2),
        )


class _Framed:
    def __init__(self, images: Images, framing: Framing) -> None:
        self.original, self._framing = images, framing
        first = self[:1]
        self.shape, self.dtype = (len(images), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: Rows) -> Tensor:
        return self._framing.batch(self.original.read(rows))
