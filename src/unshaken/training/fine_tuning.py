"""Defaults for a pretrained network, which a full-strength attack would make forget everything."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from unshaken.data import Images, as_floats
from unshaken.data.sampling import first_of_each_class
from unshaken.methods.method import Method
from unshaken.methods.parts.perturbation import perturbable
from unshaken.runtime import Runtime, evaluation_mode
from unshaken.runtime.hardware import at_least_two
from unshaken.threats import Threat
from unshaken.training.splits import Splits

ADAPTED = (
    *("lr", "batch_size", "clean_start", "warmup", "overshoot"),
    *("watchdog", "guard", "loss", "selection"),
)
WARMUP = 0.5
LEAST_BATCHES = 12  # in an epoch, so that a few hundred photos give enough steps
# Muon's and Adam's rate, as a share of the weights' own size, which differs tenfold between
# publishers. BatchNorm absorbs large steps, and a network without it needs smaller ones.
RELATIVE_LR, RELATIVE_LR_WITHOUT_BATCH_NORM = 0.08, 0.01
SGD_SHARE = 0.1
HEAD_IMAGES, HEAD_BATCH = 1024, 16
ABSENT_LOGIT = -20.0  # for the outputs of a kept head that no image has
FEW_PHOTOS, LEAST_PHOTO_SIDE = 2000, 96
# The overshoot grows with the photos' side, up to these limits on it and on the Linf budget.
MOST_OVERSHOOT, SIDE_AT_MOST_OVERSHOOT, MOST_TRAINING_EPS = 2, 224, 8 / 255


def are_few_photos(images: Images) -> bool:
    """A pretrained network learns these by heart within a few epochs."""
    channels, *sides = images.shape
    return channels == 3 and min(sides) >= LEAST_PHOTO_SIDE and len(images) <= FEW_PHOTOS


def adapted(method: Method, model: nn.Module, splits: Splits, threats: Sequence[Threat]) -> Method:
    batch_size = 2 ** round(math.log2(max(16, len(splits.training) / LEAST_BATCHES)))
    # Two standard errors, at their largest: the luckiest of many epochs gains about that much.
    chance = round(1 / math.sqrt(len(splits.validation)), 3)
    return method.with_defaults(
        lr=float(f"{_learning_rate(method, model):.2g}"),
        batch_size=min(method.batch_size, batch_size),
        clean_start=0,
        warmup=WARMUP,
        overshoot=_overshoot(method, splits, threats),
        # Any cheap attack falls short on a network that has no robustness to lose yet.
        watchdog=method.watchdog and method.watchdog.but(begins=1),
        guard=None,
        loss=method.fine_tuning_loss or method.loss,
        selection=method.selection.but(leeway=max(method.selection.leeway, chance)),
    )


def as_begun(method: Method, saved_parts: Mapping[str, Any]) -> Method:
    """A resumed run keeps the defaults of the version that began it. A loss may hold code."""
    kept = (saved_parts.keys() & ADAPTED) - {"loss"}
    return method.with_defaults(**{key: saved_parts[key] for key in kept})


@torch.no_grad()
def start_head(model: nn.Module, images: Images, runtime: Runtime, dtype: torch.dtype) -> None:
    """Point the last linear layer at each class's mean features, unless it does better already.

    A random head would spend the warm-up pushing the features around at random.
    """
    if not (layers := [layer for layer in model.modules() if isinstance(layer, nn.Linear)]):
        return
    head, seen = layers[-1], list[Tensor]()
    uses = sum(p is head.weight for _, p in model.named_parameters(remove_duplicate=False))
    if uses != 1 or not all(p.requires_grad for p in head.parameters()):  # tied, or frozen
        return
    sample = images.select(
        first_of_each_class(images.labels, max(HEAD_IMAGES, 4 * head.out_features))
    )
    with evaluation_mode(model), head.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        for rows in torch.arange(len(sample)).split(HEAD_BATCH):
            batch = at_least_two(as_floats(runtime.place(sample.read(rows)), dtype))
            classes = runtime.forward(model, batch).shape[1]
    if head.bias is None or classes != head.out_features or not seen or seen[0].ndim != 2:
        return
    features, labels = torch.cat(seen)[: len(sample)].to(dtype), sample.labels.to(runtime.device)
    centre = features.mean(0)
    sums = features.new_zeros(classes, len(centre)).index_add_(0, labels, features - centre)
    weight = nn.functional.normalize(sums)
    weight /= ((features - centre) @ weight.T).std().clamp_min(1e-6)
    ours, theirs = (
        (z.argmax(1) == labels).sum() for z in ((features - centre) @ weight.T, head(features))
    )
    if ours > theirs:
        head.weight.copy_(weight)
        absent = labels.bincount(minlength=classes) == 0
        head.bias.copy_((-weight @ centre).masked_fill(absent, ABSENT_LOGIT))


def _overshoot(method: Method, splits: Splits, threats: Sequence[Threat]) -> float:
    """The larger the photos, the easier they are to fit within eps, so the attack gets more."""
    only_linf = all(threat.geometry.order == math.inf and threat.eps for threat in threats)
    # A method with no loss for fine-tuning is a published one, or trains for certificates.
    if splits.extra or not (
        method.fine_tuning_loss and only_linf and are_few_photos(splits.training)
    ):
        return method.overshoot
    by_side = MOST_OVERSHOOT * min(1, min(splits.training.shape[1:]) / SIDE_AT_MOST_OVERSHOOT)
    by_budget = MOST_TRAINING_EPS / max(threat.eps for threat in threats)
    return max(method.overshoot, round(min(by_side, by_budget), 2))


def _learning_rate(method: Method, model: nn.Module) -> float:
    if not method.optimiser.adaptive or not (weights := perturbable(model)):
        return method.lr * SGD_SHARE
    size = float(torch.stack([w.detach().square().mean().sqrt() for w in weights]).median())
    normalised = any(isinstance(layer, _NormBase) for layer in model.modules())
    relative = RELATIVE_LR if normalised else RELATIVE_LR_WITHOUT_BATCH_NORM
    return min(method.lr, relative * size)  # biases and norms share the rate, whatever their size
