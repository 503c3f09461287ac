"""Functions of logits that attacks climb and methods descend."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

NUCLEAR_GROUP = 64  # the batch size that NuAT's weights were tuned for
USES_SVD = ("cpu",)  # elsewhere it is slow or missing, and cannot be recorded in a graph
QUINTIC = (3.4445, -4.7750, 2.0315)  # Newton-Schulz: drives singular values near 1 in few rounds
# The first rounds lift values from 1e-4 of the whole, and the last make them 1 exactly.
POLAR_ROUNDS = (*[QUINTIC] * 7, *[(15 / 8, -10 / 8, 3 / 8)] * 3)


def pick(values: Tensor, classes: Tensor) -> Tensor:
    """Each row's value at its own class."""
    return values.gather(1, classes[:, None]).squeeze(1)


def without(values: Tensor, classes: Tensor) -> Tensor:
    """Each row with its own class ruled out of any maximum."""
    return values.scatter(1, classes[:, None], -math.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Per image, the true class's lead over the best other. Negative when misclassified."""
    return pick(logits, labels) - without(logits, labels).amax(1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Per image, in a form whose gradient survives when the true class has all the probability."""
    return F.softplus(without(logits, labels).logsumexp(1) - pick(logits, labels), threshold=40)


def logit_ratio(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Per image, AutoAttack's DLR: a rival's lead, over the spread of the top logits."""
    rival = without(logits, labels).amax(1) if targets is None else pick(logits, targets)
    lead, needed = rival - pick(logits, labels), 3 if targets is None else 4
    if logits.shape[1] < needed:  # too few classes to measure a spread
        return lead
    top = logits.topk(needed, 1).values
    return lead / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Per image. An output with a NaN predicts nothing, so it is wrong."""
    top, predictions = logits.max(1)
    return (predictions != labels) | top.isnan()


def kl_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Per image, KL(softmax(reference) || softmax(logits)), in log space so that it is finite."""
    log_p, log_q = F.log_softmax(reference, 1), F.log_softmax(logits, 1)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def squared_distance(logits: Tensor, reference: Tensor) -> Tensor:
    """Per image, the squared Euclidean distance between the two softmaxes."""
    return (logits.softmax(1) - reference.softmax(1)).square().sum(1)


def nuclear_norm(logits: Tensor, reference: Tensor) -> Tensor:
    """The nuclear norms of the difference in groups of 64 images, summed, over the batch size."""
    difference = logits - reference
    difference = difference.to(torch.promote_types(difference.dtype, torch.float32))
    padded = F.pad(difference, (0, 0, 0, -len(difference) % NUCLEAR_GROUP))
    groups = padded.reshape(-1, NUCLEAR_GROUP, padded.shape[1])
    norms = _by_svd if groups.device.type in USES_SVD else _by_products
    return norms(groups) / len(difference)


def _by_svd(groups: Tensor) -> Tensor:
    # SVD raises on a NaN. Hide it there and add it back, so that divergence shows in the loss.
    finite = groups.nan_to_num(0.0, 0.0, 0.0)
    values = torch.linalg.svdvals(finite)
    # A singular value of zero has no direction of its own: let it pass no gradient.
    real = values > values[:, :1] * 8 * torch.finfo(values.dtype).eps
    return (values * real).sum() + (groups - finite).detach().sum()


def _by_products(groups: Tensor) -> Tensor:
    """The norm of A is the sum of A times its polar factor, which is also its gradient."""
    wide = groups if groups.shape[1] <= groups.shape[2] else groups.mT
    size = torch.linalg.matrix_norm(wide.detach(), keepdim=True)
    scaled = wide.detach() / size.clamp_min(torch.finfo(wide.dtype).tiny)
    return (newton_schulz(scaled, POLAR_ROUNDS) * wide).sum()


def newton_schulz(matrices: Tensor, rounds: Iterable[tuple[float, float, float]]) -> Tensor:
    """Each round takes every singular value s of some wide matrices to a s + b s^3 + c s^5."""
    for a, b, c in rounds:
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
