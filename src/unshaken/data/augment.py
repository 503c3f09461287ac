"""Augment a whole batch at once, on its device and in its own dtype.

Each image comes with its own row of uniform draws, so the result is the same however a batch is
shared out between processes.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from unshaken.data.images import as_floats
from unshaken.threats import per_image

DRAWS = 3  # per image
FROM_FILES = "resized-crop"  # decoding threads do the crop, so only the flip is left
LEAST_AREA = 0.2  # of a zoom's window
WIDEST_ASPECT = 4 / 3  # of that window, and of a crop from a file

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


def zoom(images: Tensor, draws: Tensor) -> Tensor:
    """Enlarge a random window to the whole image (Szegedy et al., 2015). It returns floats."""
    # A flip uses only the first bit of its draw, and the later bits are independent of it.
    area, aspect = (draws[:, 0] * 2 % 1, draws[:, 0] * 2**12 % 1)
    area, aspect = LEAST_AREA + (1 - LEAST_AREA) * area, WIDEST_ASPECT ** (2 * aspect - 1)
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    centres = (2 * draws[:, 1:] - 1) * (1 - sides)
    images = as_floats(images, torch.promote_types(images.dtype, torch.float32))
    windows = torch.cat([sides.diag_embed(), centres[:, :, None]], 2).to(images)
    grid = F.affine_grid(windows, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


AUGMENTATIONS: dict[str, Augmentation] = {
    "none": lambda images, _: images,
    "flip": flip,
    "crop": crop,
    "crop-flip": lambda images, draws: flip(crop(images, draws), draws),
    "shift": lambda images, draws: crop(images, draws, 16),
    "shift-flip": lambda images, draws: flip(crop(images, draws, 16), draws),
    "zoom": zoom,
    "zoom-flip": lambda images, draws: flip(zoom(images, draws), draws),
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
