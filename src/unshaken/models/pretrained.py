"""Tell from a model's weights whether it has been trained."""

from statistics import median

import torch
from torch import Tensor, nn

LEAST_SIDE, MOST_SIDE = 8, 512  # of the matrices that are examined; larger ones are cut
STRUCTURED = 1.1  # times what chance gives; new networks have 0.99, and hub models 1.5 or more


@torch.no_grad()
def looks_trained(model: nn.Module) -> bool:
    """Either sign is enough. A new head on a trained body leaves both."""
    layers = [dict(layer.named_parameters(recurse=False)) for layer in model.modules()]
    weighted = [each for each in layers if "weight" in each]
    # Normalisation layers start with one value in all of their biases.
    biases = [each["bias"] for each in weighted if each["weight"].ndim == 1 and "bias" in each]
    moved = [bool(bias.min() < bias.max()) for bias in biases if bias.numel() > 1]
    matrices = [each["weight"].flatten(1) for each in weighted if each["weight"].ndim > 1]
    ratios = [_against_chance(each) for each in matrices if min(each.shape) >= LEAST_SIDE]
    return sum(moved) > len(moved) / 2 or median(ratios or [0]) > STRUCTURED


def _against_chance(weight: Tensor) -> float:
    """Independent draws of deviation s give an m x n matrix a norm of s (sqrt m + sqrt n)."""
    part = weight[:MOST_SIDE, :MOST_SIDE].float().cpu()
    part = part - part.mean()
    expected = part.std() * sum(side**0.5 for side in part.shape)
    return float(torch.linalg.matrix_norm(part, 2) / expected) if expected > 0 else 0.0
