"""Adversarial weight perturbation: take the training step from nearby weights that fit worse."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from unshaken.methods.parts.schedules import has_begun
from unshaken.methods.step import Step
from unshaken.runtime import fused, keeping_buffers
from unshaken.settings import Count, Positive, Proportion, Settings


def small_loss(classes: int) -> float:
    """MLCAT's L_min: 1.5 at 10 classes and 4 at 100, as a power of the loss of a blind guess."""
    return min(1.5 * math.log10(classes) ** math.log2(4 / 1.5), 0.9 * math.log(classes))


def perturbable(model: nn.Module) -> list[Tensor]:
    """The trainable weights of convolutions and linear layers, shared ones once."""
    layers = (layer for layer in model.modules() if isinstance(layer, _ConvNd | nn.Linear))
    weights = {id(layer.weight) for layer in layers}
    return [p for p in model.parameters() if id(p) in weights and p.requires_grad]


class Perturbation(Settings):
    """The defaults are MLCAT's (Yu et al., 2022)."""

    size: Positive = 0.01
    """As a share of the weights' own norm."""
    rounds: Count = 10
    scale: Literal["whole", "per-tensor"] = "whole"
    objective: Literal["small-losses", "cross-entropy", "training-loss"] = "small-losses"
    below: Positive | None = None
    """What counts as a small loss. By default it follows the class count."""
    start: Proportion = 0.0

    @contextmanager
    def applied(
        self, step: Step, weights: list[Tensor], training_loss: Callable[[Step], Tensor]
    ) -> Iterator[None]:
        """Add the perturbation to `weights`, and subtract the same one after the block."""
        if not has_begun(self.start, step.clock):
            yield
            return
        with keeping_buffers(step.network.module):
            shift = self._search(step, weights, training_loss)
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_sub_(weights, shift)

    def _search(
        self, step: Step, weights: list[Tensor], training_loss: Callable[[Step], Tensor]
    ) -> list[Tensor]:
        """Leaves the weights perturbed."""
        origin = fused.clones(weights)
        radii, ascent = self.size * self._norms(origin), list[Tensor]()
        for _ in range(self.rounds):
            loss = self._loss(step, training_loss)
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            step.passes.clear()
            step.share.average(gradients)
            ascent = [*(torch._foreach_add(ascent, gradients) if ascent else gradients)]
            factors = radii / (self._norms(ascent) + 1e-20)
            shift = [*torch._foreach_mul(ascent, [*factors] if factors.ndim else factors)]
            fused.copy(zip(weights, torch._foreach_add(origin, shift), strict=True))
        return shift

    def _loss(self, step: Step, training_loss: Callable[[Step], Tensor]) -> Tensor:
        if self.objective == "training-loss":
            return training_loss(step)
        logits = step.logits("adversarial")
        losses = F.cross_entropy(logits, step.labels, reduction="none")
        if self.objective == "small-losses":
            losses = losses * (losses < (self.below or small_loss(logits.shape[1])))
        return losses.mean()

    def _norms(self, tensors: list[Tensor]) -> Tensor:
        norms = torch.stack(torch._foreach_norm(tensors))
        return norms if self.scale == "per-tensor" else norms.norm()
