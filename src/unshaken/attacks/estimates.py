"""Estimate the gradient of a model that has none, from its outputs at nearby points."""

import math
from typing import Any

import torch
from torch import Tensor

from unshaken.attacks.gradient import Model

MOST_DIRECTIONS = 3072  # every pixel of a CIFAR image; a larger one gets its lowest frequencies
AMPLITUDES = tuple(levels / 255 for levels in (1, 2, 4, 8, 16, 32, 64))
TRIALS = 32


@torch.no_grad()
def best_amplitude(model: Model, images: Tensor, batch_size: int) -> float:
    """Choose the size of probe that the model answers most linearly.

    A small one drowns in the model's rounding, and a large one meets its curvature.
    """
    images = images[torch.arange(TRIALS) % len(images)]
    noise = torch.rand_like(images) * 2 - 1

    def linearity(amplitude: float) -> float:
        centres = images.clamp(amplitude, 1 - amplitude)
        behind, level, ahead = (
            torch.cat([model(each) for each in (centres + side * noise).split(batch_size)])
            for side in (-amplitude, 0, amplitude)
        )
        rise, fall = (d.nan_to_num(0, 0, 0).flatten() for d in (ahead - level, level - behind))
        return float(torch.cosine_similarity(rise, fall, 0))

    return max(AMPLITUDES, key=linearity)


def estimating(model: Model, amplitude: float, batch_size: int) -> Model:
    """Return `model` with a backward pass that takes a finite difference along each direction.

    The directions are cosine waves. A wave moves every pixel, so its effect stands out from the
    rounding inside a model far better than that of a single pixel.
    """
    return lambda points: _Estimated.apply(points, model, amplitude, batch_size)


class _Estimated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, model: Model, *settings: Any) -> Tensor:
        ctx.save_for_backward(points)
        ctx.settings = model, *settings
        return model(points.detach())

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors[0].detach(), weights, strict=True)
        return torch.stack([_gradient(*pair, *ctx.settings) for pair in pairs]), None, None, None


def _gradient(image: Tensor, weights: Tensor, model: Model, amplitude: float, size: int) -> Tensor:
    """Estimate the gradient of one image's logits, summed with these weights."""
    channels, height, width = image.shape
    share = min(1.0, math.sqrt(MOST_DIRECTIONS / image.numel()))
    down, across = (_waves(side, max(1, int(side * share))).to(image) for side in (height, width))
    shape = channels, len(down), len(across)
    centre = image.clamp(amplitude, 1 - amplitude)  # so that no probe leaves [0, 1]
    level, slopes = model(centre[None]), []
    for batch in torch.arange(math.prod(shape), device=image.device).split(size):
        channel, row, column = torch.unravel_index(batch, shape)
        probes = centre.repeat(len(batch), 1, 1, 1)
        waves = down[row, :, None] * across[column, None]
        # Random signs turn the bias from the model's curvature into noise.
        steps = amplitude * (2.0 * torch.randint_like(batch, 2) - 1).to(image)
        probes[torch.arange(len(batch)), channel] += steps[:, None, None] * waves
        slopes.append((model(probes) - level).nan_to_num(0, 0, 0) @ weights / steps)
    down, across = (each / each.square().sum(1, keepdim=True) for each in (down, across))
    return down.T @ torch.cat(slopes).view(shape) @ across


def _waves(length: int, count: int) -> Tensor:
    """Return the first rows of the discrete cosine transform, which are orthogonal."""
    return (math.pi / length * torch.arange(count)[:, None] * (torch.arange(length) + 0.5)).cos()
