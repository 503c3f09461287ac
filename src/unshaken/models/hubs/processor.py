"""Infer a network's preprocessing by running its publisher's processor on test pictures.

Settings alone are not enough: each processor reads them its own way, and some take steps that no
setting names.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unshaken.data.resize import Interpolation, Pair, Resize
from unshaken.errors import InputError, first_line
from unshaken.models.hubs.base import ModelCard
from unshaken.models.preprocessing import Preprocessing
from unshaken.parsing import LARGEST_SCALING

TOLERANCE = 2.5  # grey levels: Pillow and PyTorch each round after both passes of a resize
LARGEST_PROBE = 250  # its shorter side, which bounds the time


def refusal(name: str, cause: str) -> InputError:
    return InputError(
        f"Cannot reproduce the preprocessing of {name}: its processor {cause}. Prepare the images "
        "as its publisher does, as arrays from 0 to 1, and pass a module that takes those "
        "(model=... in Python, or FILE.py:CALLABLE)."
    )


def plain_resize(name: str, sides: Pair, channels: int, interpolation: str) -> Resize:
    if interpolation not in get_args(Interpolation):
        raise refusal(name, f"resizes with {interpolation} interpolation")
    return Resize(size=sides, channels=channels, interpolation=interpolation, library="pillow")


def cropping(resize: Resize, shares: tuple[float, float]) -> Resize:
    """Set the crop to keep these fractions of height and width, using `kept` where possible."""
    if shares[0] == shares[1] and (shares[0] == 1 or not resize.stretch):
        return resize.but(kept=shares[0])
    return resize.but(shares=shares)


class Processor:
    """This probes a publisher's image processor, `process`, to find our equivalent of it.

    `process` takes a picture, or a byte tensor if no picture has that many `channels`. `stated`
    holds the published means and deviations, which give a measured value its last digits.
    """

    def __init__(
        self, name: str, process: Callable[[Any], Tensor], channels: int, stated: Sequence[float]
    ) -> None:
        self._name, self._process, self._channels, self._stated = name, process, channels, stated
        self._flat, self._noisy = cache(self._from_flat), cache(self._from_noise)

    def sides(self) -> Pair:
        """Return the height and width of the processor's output."""
        wide, tall = self._flat(0), self._flat(255, (48, 32))
        if wide.shape != tall.shape:
            raise refusal(self._name, "gives each picture a size of its own, not one for all")
        return wide.shape[1], wide.shape[2]

    def card(self, resizes: Iterable[Resize], class_names: Sequence[str] | None) -> ModelCard:
        """Build the model card from the first of `resizes` that reproduces the processor."""
        mean, std, bgr = self._scaling()
        offset, scale = (255 * torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

        def error(resize: Resize, size: Pair) -> float:
            image, theirs = self._noisy(size)
            is_picture = isinstance(image, Image.Image)
            ours = resize.picture(image) if is_picture else resize.batch(image[None])[0]
            if ours.shape != theirs.shape:
                return 255
            levels = (theirs.flip(0) if bgr else theirs) * scale + offset
            return float(levels.sub_(ours).abs_().max())

        closest = math.inf
        for resize in resizes:
            errors = (error(resize, size) for size in _probe_sizes(resize))
            excess = next((each for each in errors if not each <= TOLERANCE), None)
            if excess is None:
                preprocessing = Preprocessing(
                    resize=resize, class_names=class_names or None, synonyms=True
                )
                return ModelCard(mean, std, preprocessing, bgr=bgr)
            closest = min(closest, excess)
        raise refusal(
            self._name,
            "resizes, crops, pads or recolours in a way of its own (on a test picture, the closest "
            f"match is off by {closest:.0f} grey levels)",
        )

    def _scaling(self) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
        """Infer the mean, deviation and channel order from the output for flat colours."""
        height, width = self.sides()
        red = (255, *[0] * (self._channels - 1))
        flats = self._flat(0), self._flat(255, (48, 32)), self._flat(red)
        black, white, tinted = (each[:, height // 2, width // 2].double() for each in flats)
        bgr = self._channels == 3 and bool(tinted[0] == black[0] and tinted[2] != black[2])
        if bgr:
            black, white = black.flip(0), white.flip(0)
        gain = white - black
        mean, std = (tuple(map(self._tidy, each.tolist())) for each in (-black / gain, 1 / gain))
        if not all(abs(value) <= LARGEST_SCALING for value in mean + std) or min(std) <= 0:
            raise refusal(
                self._name,
                f"standardises pixels from 0 to 1 with mean {mean} and deviation {std}, where "
                f"values up to {LARGEST_SCALING} and a positive deviation are supported",
            )
        return mean, std, bgr

    def _tidy(self, value: float) -> float:
        """Remove float32 rounding noise: 0.485, not 0.48500001."""
        close = (float(each) for each in self._stated if math.isclose(each, value, rel_tol=2e-6))
        return next(close, float(f"{value:.6g}") + 0.0)  # the sum turns -0.0 into 0.0

    def _from_flat(self, colour: int | tuple[int, ...], size: Pair = (32, 48)) -> Tensor:
        return self._run(_as_image(np.full((*size, self._channels), colour, np.uint8)))

    def _from_noise(self, size: Pair) -> tuple[Any, Tensor]:
        """Noise shows any shift or other interpolation. Its range leaves bicubic room to ring."""
        shape = (*size, self._channels)
        image = _as_image(np.random.default_rng(0).integers(48, 208, shape, np.uint8))
        return image, self._run(image)

    def _run(self, image: Any) -> Tensor:
        try:
            output = self._process(image)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # any library's, and no fault of the name or the connection
            raise refusal(self._name, f"fails on a test picture ({first_line(error)})") from None
        if output.ndim != 3 or len(output) != self._channels:
            raise refusal(
                self._name,
                f"gives an array of shape {tuple(output.shape)}, not an image with the network's "
                f"{self._channels} channel(s)",
            )
        return output.float()


def _as_image(pixels: np.ndarray) -> Image.Image | Tensor:
    if pixels.shape[2] in (1, 3):
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _probe_sizes(resize: Resize) -> list[Pair]:
    """Choose a wide and a smaller, tall size on which the ways of rounding differ most.

    Their sides are odd, so that no new pixel lies exactly between two old ones.
    """
    ways = [
        resize.but(size_rounding=size, corner_rounding=corner)
        for size in ("down", "nearest")
        for corner in ("down", "nearest")
    ]

    def outcomes(size: Pair) -> int:
        return len({repr(way.plan(*size)) for way in ways}) * (size != resize.sides)

    large = min(LARGEST_PROBE, 2 * max(resize.sides)) + 5 | 1
    small = large // 3 + 2 | 1
    wide = [(large, large * 4 // 3 + step | 1) for step in range(0, 40, 2)]
    tall = [(2 * small + step | 1, small) for step in range(0, 40, 2)]
    return [max(wide, key=outcomes), max(tall, key=outcomes)]
