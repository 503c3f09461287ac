"""Augment a whole batch at once, on its device and in its own dtype.

Each image comes with its own row of uniform draws, so the result is the same however a batch is
shared out between processes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.threats import per_image

DRAWS = 3  # per image
FROM_FILES = "resized-crop"  # decoding threads do the crop, so only the flip is left

Augmentation = Callable[[Tensor, Tensor], Tensor]


def flip(images: Tensor, draws: Tensor) -> Tensor:
    """Mirror half of the images."""
    return images.flip(3).where(per_image(draws[:, 0] < 0.5), images)


def crop(images: Tensor, draws: Tensor, part: int = 8) -> Tensor:
    """Pad with zeros by 1/`part` of the side (4 pixels of 32), and cut a random window."""
    count, _, height, width = images.shape
    pad = max(1, min(height, width) // part)
    windows = F.pad(images, (pad,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = (draws[:, 1:] * (2 * pad + 1)).long().T
    return windows[torch.arange(count, device=images.device), :, top, left]


AUGMENTATIONS: dict[str, Augmentation] = {
    "none": lambda images, _: images,
    "flip": flip,
    "crop": crop,
    "crop-flip": lambda images, draws: flip(crop(images, draws), draws),
    "shift": lambda images, draws: crop(images, draws, 16),
    "shift-flip": lambda images, draws: flip(crop(images, draws, 16), draws),
    FROM_FILES: flip,
}
WIDER = {"widening": ("shift-flip", "crop-flip"), "widening-no-flip": ("shift", "crop")}
AUGMENTATIONS |= {name: AUGMENTATIONS[narrow] for name, (narrow, _) in WIDER.items()}


def augmentation(name: str, overfitting: bool) -> Augmentation:
    """Look up an augmentation. Wide crops slow learning, so "widening" waits for overfitting."""
    return AUGMENTATIONS[WIDER[name][overfitting] if name in WIDER else name]


def usual_augmentation(
    shape: tuple[int, ...], light: bool, widens: bool, may_mirror: Callable[[], bool]
) -> str:
    """Choose the default. As in the papers, only colour photos are shifted and mirrored."""
    if shape[0] != 3 or min(shape[1:]) < 32:
        return "none"
    if light and widens:
        return "widening" if may_mirror() else "widening-no-flip"
    return ("shift" if light else "crop") + ("-flip" if may_mirror() else "")
