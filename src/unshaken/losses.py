"""Functions of logits that attacks maximise and training methods minimise."""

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
    """Return each row's value at its own class."""
    return values.gather(1, classes[:, None]).squeeze(1)


def without(values: Tensor, classes: Tensor) -> Tensor:
    """Set each row's value at its own class to -inf, which excludes it from a maximum."""
    return values.scatter(1, classes[:, None], -math.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each image's true logit minus its highest other logit, negative if misclassified."""
    return pick(logits, labels) - without(logits, labels).amax(1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each image's cross-entropy, in a form that keeps its gradient at full confidence."""
    return F.softplus(without(logits, labels).logsumexp(1) - pick(logits, labels), threshold=40)


def generalised_cross_entropy(logits: Tensor, targets: Tensor, power: float) -> Tensor:
    """Return (1 - p^q) / q for each image (Zhang and Sabuncu, 2018).

    For rows of probabilities, p is exp(-KL), so the loss is still lowest where the output is them.
    """
    gap = F.cross_entropy(logits, targets, reduction="none")
    gap = gap + torch.xlogy(targets, targets).sum(1) if targets.ndim == 2 else gap
    return -torch.expm1(-power * gap) / power


def logit_ratio(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return AutoAttack's DLR loss: the negative margin over the spread of the top logits."""
    other = without(logits, labels).amax(1) if targets is None else pick(logits, targets)
    gap, needed = other - pick(logits, labels), 3 if targets is None else 4
    if logits.shape[1] < needed:  # too few classes to measure a spread
        return gap
    top = logits.topk(needed, 1).values
    return gap / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Return whether each image is misclassified. An output with a NaN counts as wrong."""
    top, predictions = logits.max(1)
    return (predictions != labels) | top.isnan()


def kl_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """Return each image's KL(softmax(reference) || softmax(logits)), computed in log space."""
    log_p, log_q = F.log_softmax(reference, 1), F.log_softmax(logits, 1)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def squared_distance(logits: Tensor, reference: Tensor) -> Tensor:
    """Return each image's squared Euclidean distance between the two softmaxes."""
    return (logits.softmax(1) - reference.softmax(1)).square().sum(1)


def nuclear_norm(logits: Tensor, reference: Tensor) -> Tensor:
    """Sum the difference's nuclear norm over groups of 64 images, and divide by the batch size."""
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
    """Compute the norm without an SVD, as the sum of A times its polar factor (its gradient)."""
    wide = groups if groups.shape[1] <= groups.shape[2] else groups.mT
    size = torch.linalg.matrix_norm(wide.detach(), keepdim=True)
    scaled = wide.detach() / size.clamp_min(torch.finfo(wide.dtype).tiny)
    return (newton_schulz(scaled, POLAR_ROUNDS) * wide).sum()


def newton_schulz(matrices: Tensor, rounds: Iterable[tuple[float, float, float]]) -> Tensor:
    """Map each singular value s of the wide matrices to a s + b s^3 + c s^5, once per round."""
    for a, b, c in rounds:
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
