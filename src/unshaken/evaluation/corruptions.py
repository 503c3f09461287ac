"""Accuracy under everyday changes that no attacker chose, and the error of the probabilities."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from unshaken.data import as_floats
from unshaken.evaluation.target_model import TargetModel

BINS = 15
TALLIES = ("right_when_corrupted", "overconfidence")
STRENGTHS = {  # from mild to severe
    "noise": (0.02, 0.05, 0.1),  # its deviation
    "blur": (0.01, 0.02, 0.04),  # its deviation, as a share of the shorter side
    "jpeg": (75, 40, 15),  # the quality
    "contrast": (0.75, 0.5, 0.25),  # the factor
    "darker": (0.75, 0.5, 0.25),
    "brighter": (1.25, 1.5, 2.0),
}


def tally(model: TargetModel, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return sums over the images, so that those of several chunks add up."""
    right = [(model.classify(x)[0] == labels).sum() for x in _corrupted(images)]
    predictions, logits = model.classify(images)
    confidence = model.probabilities(logits).amax(1).nan_to_num(0.0).cpu().double()
    bins = (confidence * BINS).long().clamp_max(BINS - 1)
    excess = bins.bincount(confidence - (predictions == labels).cpu().double(), BINS)
    return {"right_when_corrupted": torch.stack(right).cpu(), "overconfidence": excess}


def summary(totals: dict[str, Tensor], count: int) -> dict[str, Any]:
    kinds = ((name, value) for name, values in STRENGTHS.items() for value in values)
    rows = zip(kinds, totals["right_when_corrupted"].tolist(), strict=True)
    return {
        "corruptions": [
            {"name": name, "strength": value, "accuracy": right / count}
            for (name, value), right in rows
        ],
        "calibration_error": float(totals["overconfidence"].abs().sum()) / count,
    }


def _corrupted(images: Tensor) -> Iterator[Tensor]:
    from torchvision.transforms.v2 import functional  # slow to import

    def blur(share: float) -> Tensor:
        deviation = share * (side := min(images.shape[2:]))
        reach = min(side - 1, round(3 * deviation) + 1)
        return functional.gaussian_blur(images, [2 * reach + 1] * 2, [deviation] * 2)

    def jpeg(quality: float) -> Tensor:
        levels = functional.jpeg((images * 255).round().byte().cpu(), int(quality))
        return as_floats(levels.to(images.device), images.dtype)

    changes: dict[str, Callable[[float], Tensor]] = {
        "noise": lambda deviation: functional.gaussian_noise(images, sigma=deviation),
        "blur": blur,
        "jpeg": jpeg,
        "contrast": lambda factor: functional.adjust_contrast(images, factor),
        "darker": lambda factor: functional.adjust_brightness(images, factor),
        "brighter": lambda factor: functional.adjust_brightness(images, factor),
    }
    return (changes[name](value) for name, values in STRENGTHS.items() for value in values)
