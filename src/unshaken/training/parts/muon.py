"""Muon (Jordan et al., 2024) for whole networks.

PyTorch's own takes only two-dimensional weights, and always works in bfloat16, which is very
slow on a processor that has to emulate it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from unshaken.losses import QUINTIC
from unshaken.runtime.replay import Scalar

ROUNDS = 3  # five are usual; three train as well, and cost less on a small network


def orthogonalise(matrix: Tensor) -> Tensor:
    """Keeps the singular vectors and brings all but the smallest values near 1 (Newton-Schulz)."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = QUINTIC
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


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
        for weight in matrices["params"]:
            if weight.grad is not None:
                self._muon(weight, matrices["lr"], matrices["momentum"], matrices["weight_decay"])
        self._adam([p for p in others["params"] if p.grad is not None], others["lr"])

    def _muon(self, weight: Tensor, lr: Scalar, momentum: Scalar, weight_decay: float) -> None:
        state, gradient = self.state[weight], weight.grad
        assert gradient is not None
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        state["velocity"].lerp_(gradient, 1 - momentum)
        ahead = gradient.lerp(state["velocity"], momentum)  # Nesterov
        matrix = (ahead.bfloat16() if self.bfloat16 else ahead).flatten(1)
        # Scaled to the size of Adam's updates, so that one learning rate serves both.
        size = 0.2 * max(matrix.shape) ** 0.5
        weight.mul_(1 - lr * weight_decay)
        update = orthogonalise(matrix).reshape_as(weight)
        if isinstance(lr, Tensor):
            weight.addcmul_(update, lr, value=-size)
        else:
            weight.sub_(update, alpha=lr * size)

    def _adam(self, parameters: list[Tensor], lr: Scalar) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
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
