"""Classify with a random model, by the mean of as few passes as settle each image."""

from collections.abc import Callable

import torch
from torch import Tensor

SEARCH_DRAWS = 4  # passes behind each step of an attack
STAGES = (4, 8, 16, 32, 64)  # the numbers of passes after which a prediction is tested
CONFIDENCE = 4  # in standard errors of the mean margin


def mean_logits(run: Callable[[Tensor], Tensor], images: Tensor, deviation: float) -> Tensor:
    """`deviation` is that of a margin in one pass. An image that varies more uses its own."""
    rows, draws = torch.arange(len(images), device=images.device), list[Tensor]()
    means: Tensor | None = None
    for count in STAGES:
        draws += [run(images[rows]) for _ in range(count - len(draws))]
        mean = (stacked := torch.stack(draws, 1)).mean(1)
        means = mean if means is None else means.index_copy(0, rows, mean)
        top_two = mean.topk(2).indices[:, None].expand(-1, count, -1)
        margins = -stacked.gather(2, top_two).diff().squeeze(2)
        error = margins.std(1).clamp_min(deviation) / count**0.5
        unsettled = margins.mean(1) < CONFIDENCE * error
        rows, draws = rows[unsettled], [each[unsettled] for each in draws]
        if not len(rows):
            break
    assert means is not None
    return means
