"""Muon (Jordan et al., 2024) for whole networks.

PyTorch's own takes only two-dimensional weights, and always works in bfloat16, which is very
slow on a processor that has to emulate it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from unshaken.losses import QUINTIC, newton_schulz
from unshaken.runtime import fused
from unshaken.runtime.fused import Scalar

ROUNDS = 3  # five are usual; three train as well, and cost less on a small network


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keeps the singular vectors and brings all but the smallest values near 1 (Newton-Schulz)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    size = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = matrices / size.clamp_min(1e-12)
    if matrices.dtype == torch.bfloat16 or matrices.shape[2] < 2 * matrices.shape[1]:
        return newton_schulz(matrices, [QUINTIC] * ROUNDS)
    return _left_factor(matrices @ matrices.mT, ROUNDS) @ matrices


def _left_factor(gram: Tensor, rounds: int) -> Tensor:
    """Multiply the rounds' factors together, so that a wide matrix is in only two products.

    Rounding errors grow from round to round in this form, so it is not for bfloat16.
    """
    a, b, c = QUINTIC
    factor = gram.baddbmm(gram, gram, beta=b, alpha=c)
    factor.diagonal(0, 1, 2).add_(a)
    return factor if rounds == 1 else _left_factor(factor @ gram @ factor, rounds - 1) @ factor


class MuonWithAdam(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: list[Tensor],
        others: list[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        bfloat16: bool,
    ) -> None:
        groups: list[dict[str, Any]] = [
            {"params": matrices, "momentum": momentum},
            {"params": others},
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.bfloat16 = bfloat16

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        matrices, others = self.param_groups
        if weights := [p for p in matrices["params"] if p.grad is not None]:
            self._muon(weights, matrices["lr"], matrices["momentum"], matrices["weight_decay"])
        self._adam([p for p in others["params"] if p.grad is not None], others["lr"])

    def _muon(self, weights: list[Tensor], lr: Scalar, momentum: Scalar, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        fused.blend(zip(velocities, gradients, strict=True), 1 - momentum)
        gradients = fused.clones(gradients)  # the caller may still read the weights' own
        fused.blend(zip(gradients, velocities, strict=True), momentum)  # Nesterov
        torch._foreach_mul_(weights, 1 - lr * decay)
        alike = defaultdict(list)  # weights of one shape share their kernels
        for weight, ahead in zip(weights, gradients, strict=True):
            if not weight.is_contiguous():  # any order of the columns does, so take the memory's
                weight, ahead = weight.movedim(1, -1), ahead.movedim(1, -1)
            alike[weight.shape].append((weight, ahead))
        for pairs in alike.values():
            steps = torch.stack([ahead for _, ahead in pairs])
            matrices = steps.view(*steps.shape[:2], -1)
            directions = orthogonalise(matrices.bfloat16() if self.bfloat16 else matrices)
            # Scaled to the size of Adam's updates, so that one learning rate serves both.
            matrices.copy_(directions).mul_(lr * (0.2 * max(matrices.shape[1:]) ** 0.5))
            torch._foreach_sub_([weight for weight, _ in pairs], steps.unbind())

    def _adam(self, parameters: list[Tensor], lr: Scalar) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = parameter.new_zeros((), dtype=torch.float32)
                state["mean"] = torch.zeros_like(parameter)
                state["square"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [p.grad for p in parameters if p.grad is not None],
            [state["mean"] for state in states],
            [state["square"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
