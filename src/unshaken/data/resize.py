"""Bring an image of any size to a model's input size."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from unshaken.data.images import Images, Rows, as_floats
from unshaken.parsing import MAX_SIDE, ImageSize
from unshaken.settings import Count, Number, Settings, Whole

Box = tuple[float, float, float, float]
"""A box is (left, top, right, bottom)."""
Pair = tuple[int, int]
"""A pair is (vertical, horizontal)."""
Kept = Annotated[Number, Field(ge=0.1, le=10)]
Level = Annotated[Whole, Field(ge=0, le=255)]
Rounding = Literal["down", "nearest"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class Resize(Settings):
    """A resize followed by a centre crop.

    Runs and exports store these fields, so a default or a value never changes its meaning.
    """

    size: ImageSize
    channels: Count | None = None
    kept: Kept = 1.0
    """The crop keeps this fraction of the shorter side. Above 1, it adds a border."""
    stretch: bool = False
    """Resize both sides to fit, and crop nothing unless `shares` says so."""
    interpolation: Interpolation = "bilinear"
    library: Literal["pillow", "torch", "opencv"] | None = None
    """This library's resize is matched to the pixel. Each clips and breaks ties differently,
    and OpenCV does not blur as it shrinks."""
    shares: tuple[Kept, Kept] | None = None
    """These replace `kept` with one fraction each for height and width, also under `stretch`."""
    fit: Literal["cover", "inside", "crop-first", "crop-only"] = "cover"
    """Resize to cover size / kept, or to lie inside it, or crop first and resize what is kept."""
    fill: Annotated[tuple[Level, ...], Field(min_length=1)] = (0,)
    """This is the colour of the border."""
    size_rounding: Rounding = "down"
    corner_rounding: Rounding = "nearest"
    """Libraries differ in these two, and either can move the whole image by a pixel."""
    skips_right_size: bool = True
    """An image that has the final size already is left as it is."""

    @property
    def sides(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def __str__(self) -> str:
        if self.fit == "crop-only":
            return f"cropped to {self.sides[0]} x {self.sides[1]}"
        how = "stretched" if self.stretch else "resized"
        if self.fit == "inside" or max(self._shares) > 1:
            how += " and padded"
        elif not self.stretch or min(self._shares) < 1:
            how += " and cropped"
        return f"{how} to {self.sides[0]} x {self.sides[1]}"

    def picture(self, picture: Image.Image, box: Box | None = None) -> Tensor:
        """Resize an L or RGB picture to channels-first bytes. `box` replaces the centre crop."""
        if box:
            return self._bytes(picture.resize(self.sides[::-1], self._resampling, box))
        if self._skips(picture.size[::-1]):
            return self._bytes(picture)
        only_torch_can = (self.library, self.interpolation) == ("torch", "nearest")
        if only_torch_can or self.library == "opencv":
            return self.batch(self._bytes(picture)[None])[0]
        if self.fit == "crop-first":
            picture = picture.crop(_corners(*self._first_crop(picture.height, picture.width)))
        (rows, columns), part = self.plan(picture.height, picture.width)
        left, top, right, bottom = _corners(*part)
        if self.library and max(rows, columns) <= MAX_SIDE:  # a thin strip would fill the memory
            if self.library == "torch":  # always the width first, where Pillow chooses
                picture = picture.resize((columns, picture.height), self._resampling)
            picture = picture.resize((columns, rows), self._resampling).crop(_corners(*part))
        else:
            x, y = picture.width / columns, picture.height / rows
            box = left * x, top * y, min(right * x, picture.width), min(bottom * y, picture.height)
            picture = picture.resize((right - left, bottom - top), self._resampling, box)
        return self._padded(self._bytes(picture)[None])[0]

    def batch(self, pixels: Tensor) -> Tensor:
        """Resize a batch of bytes or floats, keeping its dtype."""
        if not self._skips(pixels.shape[2:]):
            if self.fit == "crop-first":
                down, across = self._first_crop(*pixels.shape[2:])
                pixels = pixels[:, :, down, across]
            resized, (down, across) = self.plan(*pixels.shape[2:])
            floats = as_floats(pixels)
            if self.library in (
                "pillow",
                "torch",
            ):  # both resize bytes, which clip after the first pass too
                floats = self._interpolated(floats, (floats.shape[2], resized[1])).clamp(0, 1)
            floats = self._interpolated(floats, resized)[:, :, down, across].clamp(0, 1)
            pixels = (floats if pixels.is_floating_point() else (floats * 255).round()).to(pixels)
        if pixels.shape[1] == 1:
            pixels = pixels.expand(-1, self.channels or 1, -1, -1)
        return self._padded(pixels)

    def lazily(self, images: Images) -> Images:
        """Return images that are resized as they are read."""
        same = self.batch(images.read(slice(1))).shape[1:] == images.shape
        if same and self.skips_right_size:
            return images
        return replace(images, pixels=_Resized(images.packed(), self), rows=None)

    def plan(self, height: int, width: int) -> tuple[Pair, tuple[slice, slice]]:
        """Return the size after resizing, and the rows and columns that the crop then keeps."""
        resized = self._resized(height, width)
        return resized, self._centre(self.sides, resized)

    def _skips(self, size: tuple[int, ...]) -> bool:
        return self.skips_right_size and size == self.sides

    @property
    def _shares(self) -> tuple[float, float]:
        return self.shares or ((1, 1) if self.stretch else (self.kept, self.kept))

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _interpolated(self, floats: Tensor, size: Pair) -> Tensor:
        only_pillow_can = ("pillow", "nearest"), ("pillow", "lanczos"), ("torch", "lanczos")
        if (self.library, self.interpolation) in only_pillow_can:
            planes = map(Image.fromarray, floats.flatten(0, 1).float().numpy(force=True))
            resized = np.array([plane.resize(size[::-1], self._resampling) for plane in planes])
            return torch.from_numpy(resized).view(*floats.shape[:2], *size).to(floats)
        if self.library == "opencv":
            return F.interpolate(floats, size, mode=self.interpolation)
        modes = {"nearest": "nearest-exact", "lanczos": "bicubic"}
        mode, smooth = modes.get(self.interpolation), self.interpolation != "nearest"
        return F.interpolate(floats, size, mode=mode or self.interpolation, antialias=smooth)

    def _resized(self, height: int, width: int) -> Pair:
        if self.fit == "crop-first":
            return self.sides
        if self.fit == "crop-only":
            return height, width
        rows, columns = (
            max(1, int(side / share + 1e-6))
            for side, share in zip(self.sides, self._shares, strict=True)
        )
        if self.stretch:
            return rows, columns
        shrink = (max if self.fit == "inside" else min)(height / rows, width / columns)
        rows, columns = (
            round(side / shrink) if self.size_rounding == "nearest" else int(side / shrink + 1e-6)
            for side in (height, width)
        )
        return max(1, rows), max(1, columns)

    def _first_crop(self, height: int, width: int) -> tuple[slice, slice]:
        rows, columns = (max(1, int(share * min(height, width))) for share in self._shares)
        return self._centre((rows, columns), (height, width))

    def _centre(self, part: Pair, whole: Pair) -> tuple[slice, slice]:
        def middle(length: int, room: int) -> slice:
            spare = max(0, room - length)
            start = round(spare / 2) if self.corner_rounding == "nearest" else spare // 2
            return slice(start, start + min(length, room))

        return middle(part[0], whole[0]), middle(part[1], whole[1])

    def _bytes(self, picture: Image.Image) -> Tensor:
        pixels = np.array(picture.convert("L" if self.channels == 1 else "RGB"))
        return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1))

    def _padded(self, pixels: Tensor) -> Tensor:
        count, channels, rows, columns = pixels.shape
        if (rows, columns) == self.sides:
            return pixels
        fill = self.fill if len(self.fill) == channels else [sum(self.fill) // len(self.fill)]
        colour = pixels.new_tensor(fill).view(-1, 1, 1)
        canvas = pixels.new_empty(count, channels, *self.sides)
        canvas[:] = colour / 255 if pixels.is_floating_point() else colour
        top, left = (self.sides[0] - rows) // 2, (self.sides[1] - columns) // 2
        canvas[:, :, top : top + rows, left : left + columns] = pixels
        return canvas


def _corners(down: slice, across: slice) -> tuple[int, int, int, int]:
    return across.start, down.start, across.stop, down.stop


class _Resized:
    def __init__(self, images: Images, resize: Resize) -> None:
        self.original, self._resize = images, resize
        first = self[:1]
        self.shape, self.dtype = (len(images), *first.shape[1:]), first.dtype

    def __getitem__(self, rows: Rows) -> Tensor:
        return self._resize.batch(self.original.read(rows))
