"""Augmentation of a whole batch at once, on its device and in its own type."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.threat import per_image


def flip(images: Tensor) -> Tensor:
    """Mirror half of the images."""
    mirrored = torch.rand(len(images), device=images.device) < 0.5
    return images.flip(3).where(per_image(mirrored), images)


def crop(images: Tensor) -> Tensor:
    """Pad with zeros by an eighth of the side (4 pixels of 32), and cut a random window."""
    count, _, height, width = images.shape
    pad = max(1, round(min(height, width) / 8))
    windows = F.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * pad + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    "flip": flip,
    "crop": crop,
    "crop-flip": lambda images: flip(crop(images)),
}


def usual_augmentation(shape: tuple[int, ...]) -> str:
    """As in the papers: colour photographs are cropped and flipped, grey symbols are not."""
    return "crop-flip" if shape[0] == 3 and min(shape[1:]) >= 32 else "none"
