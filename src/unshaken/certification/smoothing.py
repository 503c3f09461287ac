"""Randomised smoothing (Cohen et al., 2019), tested in stages (Horváth et al., 2022).

The smoothed classifier answers with the class that the model most often gives under Gaussian noise.
If that class has probability p, no change shorter than sigma times the normal quantile of p alters
the answer. Most images show early whether they reach the wanted radius.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from unshaken.errors import InputError
from unshaken.statistics import lowest_probability
from unshaken.threats import Threat

RISK = 0.001  # that an image's certificate, or its answer, is wrong
CHOOSING = 100  # samples choose the class, and are not used again
STAGES = (64, 256, 1024, 4096, 16_384, 131_072)
# The last stage has half of the risk. Its extra samples make it as strong as the usual 100,000.
RISKS = (*[RISK / 2 / (len(STAGES) - 1)] * (len(STAGES) - 1), RISK / 2)
HIGHEST = RISKS[-1] ** (1 / STAGES[-1])  # the probability that unanimous votes prove
HOPELESS = 0.001  # giving up wrongly loses a certificate, and never makes a false one
ABSTAINS = -1

Classify = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Smoothed:
    """Per image: the smoothed classifier's answer, and how sure it is."""

    predictions: Tensor
    radius: Tensor
    share: Tensor
    """Of the votes, for the leading class."""


def check(sigma: float, threat: Threat) -> None:
    if threat.geometry.order != 2 or not sigma:
        raise InputError("smoothing is a deviation above 0, and certifies only under norm l2.")
    if threat.eps > (most := sigma * NormalDist().inv_cdf(HIGHEST)):
        raise InputError(f"A deviation of {sigma:g} certifies an eps of {most:.3g} at most.")


def smoothed(
    classify: Classify, images: Tensor, sigma: float, eps: float, batch_size: int
) -> Smoothed:
    """Sample each image until its L2 radius is known to reach `eps`, or to fall short."""
    rows, needed = torch.arange(len(images)), NormalDist().cdf(eps / sigma)
    chosen = _votes(classify, images, rows, CHOOSING, sigma, batch_size).mode(1).values
    wins, samples = torch.zeros_like(rows), torch.zeros_like(rows)
    lowest = torch.zeros(len(rows), dtype=torch.float64)
    for count, risk in zip(STAGES, RISKS, strict=True):
        for some in rows.split(max(1, 2**22 // count)) if len(rows) else ():
            votes = _votes(classify, images, some, count - int(samples[some[0]]), sigma, batch_size)
            wins[some] += (votes == chosen[some, None]).sum(1)
            samples[some] = count
        undecided = []
        for row, won in zip(rows.tolist(), wins[rows].tolist(), strict=True):
            lowest[row] = max(float(lowest[row]), lowest_probability(won, count, risk))
            highest = 1 - lowest_probability(count - won, count, HOPELESS)
            undecided += [row] * bool(lowest[row] <= needed < highest)
        rows = torch.tensor(undecided, dtype=torch.long)
    sure = (lowest > 0.5) & (chosen >= 0)
    radius = (sigma * torch.special.ndtri(lowest)).where(sure, 0)
    return Smoothed(chosen.where(sure, ABSTAINS), radius, wins / samples)


def _votes(
    classify: Classify, images: Tensor, rows: Tensor, count: int, sigma: float, batch_size: int
) -> Tensor:
    """The noise is not clipped to the range of pixels, as in training."""
    votes = []
    for batch in rows.repeat_interleave(count).split(batch_size):
        clean = images[batch.to(images.device)]
        votes.append(classify(clean.add(torch.randn_like(clean), alpha=sigma)).cpu())
    return torch.cat(votes).view(len(rows), count)
