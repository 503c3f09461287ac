"""Adversarial weight perturbation: take the training step from nearby weights that fit worse."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from unshaken.errors import InputError
from unshaken.methods.hooks import Context, Hook, Part
from unshaken.methods.parts.schedules import has_begun
from unshaken.methods.step import Step
from unshaken.runtime import fused, keeping_buffers
from unshaken.settings import Count, Positive, Proportion

if TYPE_CHECKING:
    from unshaken.methods.method import Method


def small_loss(classes: int) -> float:
    """MLCAT's L_min: 1.5 at 10 classes and 4 at 100, as a power of the loss of a blind guess."""
    return min(1.5 * math.log10(classes) ** math.log2(4 / 1.5), 0.9 * math.log(classes))


def perturbable(model: nn.Module) -> list[Tensor]:
    """The trainable weights of convolutions and linear layers, shared ones once."""
    layers = (layer for layer in model.modules() if isinstance(layer, _ConvNd | nn.Linear))
    weights = {id(layer.weight) for layer in layers}
    return [p for p in model.parameters() if id(p) in weights and p.requires_grad]


class Perturbation(Part):
    """Adversarial weight perturbation. The defaults are MLCAT's (Yu et al., 2022)."""

    size: Positive = 0.01
    """The perturbation's norm, as a share of the weights' own."""
    rounds: Count = 10
    """The gradient steps that search for it."""
    scale: Literal["whole", "per-tensor"] = "whole"
    objective: Literal["small-losses", "cross-entropy", "training-loss"] = "small-losses"
    below: Positive | None = None
    """What counts as a small loss. By default it follows the class count."""
    start: Proportion = 0.0
    """The share of the run after which it begins."""

    def build(self, context: Context) -> Hook:
        if not (weights := perturbable(context.network.module)):
            raise InputError(
                "Weight perturbation acts on trainable convolutions and linear layers, and the "
                "model has none. Choose a method without it."
            )
        return _PerturbationHook(self, weights)

    def objections(self, method: "Method") -> Iterator[str]:
        if method.attack is None and self.objective != "training-loss":
            yield (
                "the weight perturbation maximises the loss of adversarial images, but no attack "
                "makes any. Add an attack, or set its objective to training-loss."
            )

    def passes(self, method: "Method") -> int:
        return 2 * self.rounds * (len(method.views) if self.objective == "training-loss" else 1)

    @contextmanager
    def applied(self, step: Step, weights: list[Tensor]) -> Iterator[None]:
        """Add the perturbation to `weights`, and subtract the same one after the block."""
        if not has_begun(self.start, step.clock):
            yield
            return
        with keeping_buffers(step.network.module):
            shift = self._search(step, weights)
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_sub_(weights, shift)

    def _search(self, step: Step, weights: list[Tensor]) -> list[Tensor]:
        """Find the perturbation by gradient ascent, and leave the weights perturbed."""
        origin = fused.clones(weights)
        radii, ascent = self.size * self._norms(origin), list[Tensor]()
        for _ in range(self.rounds):
            loss = self._loss(step)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            step.forget_passes()
            step.share.average(gradients)
            ascent = [*(torch._foreach_add(ascent, gradients) if ascent else gradients)]
            factors = radii / (self._norms(ascent) + 1e-20)
            shift = [*torch._foreach_mul(ascent, [*factors] if factors.ndim else factors)]
            fused.copy(zip(weights, torch._foreach_add(origin, shift), strict=True))
        return shift

    def _loss(self, step: Step) -> Tensor:
        if self.objective == "training-loss":
            return step.total_loss()
        logits = step.logits("adversarial")
        losses = F.cross_entropy(logits, step.targets, reduction="none")
        if self.objective == "small-losses":
            losses = losses * (losses < (self.below or small_loss(logits.shape[1])))
        return losses.mean()

    def _norms(self, tensors: list[Tensor]) -> Tensor:
        norms = torch.stack(torch._foreach_norm(tensors))
        return norms if self.scale == "per-tensor" else norms.norm()


class _PerturbationHook(Hook):
    def __init__(self, perturbation: Perturbation, weights: list[Tensor]) -> None:
        self.perturbation, self.weights = perturbation, weights

    def around_loss(self, step: Step) -> AbstractContextManager[object]:
        return self.perturbation.applied(step, self.weights)
