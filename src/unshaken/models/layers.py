"""Pieces that several networks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
"""Of one image: channels, height, width."""


class Standardise(nn.Module):
    """(pixels - mean) / std as a layer, so that a budget always refers to pixels in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        super().__init__()
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, torch.as_tensor(values).float().reshape(-1, 1, 1).clone())

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def conv_norm(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def pooled_classifier(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]
