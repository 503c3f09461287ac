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


def crop(images: Tensor, part: int = 8) -> Tensor:
    """Pad with zeros by this part of the side (4 pixels of 32), and cut a random window."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // part)
    windows = F.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * pad + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda images: images,
    "flip": flip,
    "crop": crop,
    "crop-flip": lambda images: flip(crop(images)),
    "shift": lambda images: crop(images, 16),
    "shift-flip": lambda images: flip(crop(images, 16)),
}


def usual_augmentation(shape: tuple[int, ...], light: bool) -> str:
    """As in the papers, colour photographs are moved and mirrored, and grey symbols are not."""
    if shape[0] == 3 and min(shape[1:]) >= 32:
        return "shift-flip" if light else "crop-flip"
    return "none"
