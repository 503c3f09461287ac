"""The optimisers that a method can name."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from unshaken.errors import InputError
from unshaken.methods.parts.muon import MuonWithAdam
from unshaken.methods.parts.perturbation import perturbable
from unshaken.runtime import Network
from unshaken.runtime.fused import Scalar
from unshaken.settings import NonNegative, Proportion, Settings

Momentum = Annotated[Proportion, Field(gt=0, lt=1)]


def _trainable(model: nn.Module, apart_from: Iterable[Tensor] = ()) -> list[Tensor]:
    excluded = set(apart_from)
    return [p for p in model.parameters() if p.requires_grad and p not in excluded]


class Optimiser(Settings):
    adaptive: ClassVar[bool] = True
    """The size of its steps does not follow the size of the gradients."""

    def build(self, network: Network, extra: Sequence[Tensor], lr: float) -> torch.optim.Optimizer:
        """`extra` are the parameters of the method's parts."""
        raise NotImplementedError

    def usual_momentum(self) -> float | None:
        """The momentum that a cyclic schedule may move."""
        return getattr(self, "momentum", None)


class Sgd(Optimiser):
    """Stochastic gradient descent with momentum."""

    kind: Literal["sgd"] = "sgd"
    momentum: Momentum = 0.9
    """The share of the last update that each step keeps."""
    weight_decay: NonNegative = 5e-4
    """The factor of the L2 penalty's gradient."""
    decay_batch_norm: bool = True
    """Whether BatchNorm's parameters decay too."""
    adaptive: ClassVar[bool] = False

    def build(self, network: Network, extra: Sequence[Tensor], lr: float) -> torch.optim.Optimizer:
        model = network.module
        norms = [layer for layer in model.modules() if isinstance(layer, _NormBase)]
        exempt = [] if self.decay_batch_norm else [p for norm in norms for p in _trainable(norm)]
        groups: list[dict[str, Any]] = [{"params": [*_trainable(model, exempt), *extra]}]
        if exempt:
            groups.append({"params": exempt, "weight_decay": 0.0})
        return torch.optim.SGD(groups, lr, self.momentum, 0, self.weight_decay, fused=True)


class Adam(Optimiser):
    """Adam with decoupled weight decay."""

    kind: Literal["adam"] = "adam"
    weight_decay: NonNegative = 0.0
    """Each step shrinks the weights by this times the learning rate."""

    def build(self, network: Network, extra: Sequence[Tensor], lr: float) -> torch.optim.Optimizer:
        parameters = [*_trainable(network.module), *extra]
        options = {"fused": True, "capturable": network.runtime.device.type == "cuda"}
        adam = torch.optim.AdamW(parameters, lr, weight_decay=self.weight_decay, **options)  # type: ignore[arg-type]
        adam._warned_capturable_if_run_uncaptured = True  # fused, that costs nothing
        return adam


class Muon(Optimiser):
    """Orthogonalised momentum for convolutions and hidden linear layers, Adam for the rest."""

    kind: Literal["muon"] = "muon"
    momentum: Momentum = 0.9
    """The share of the last update that each step keeps."""
    weight_decay: NonNegative = 0.1
    """Each step shrinks the weights by this times the learning rate."""

    def build(self, network: Network, extra: Sequence[Tensor], lr: float) -> torch.optim.Optimizer:
        matrices = perturbable(network.module)[:-1]  # the last one is the classifier
        others = [*_trainable(network.module, matrices), *extra]
        return MuonWithAdam(
            matrices, others, lr, self.momentum, self.weight_decay, network.runtime.bfloat16
        )


def moments(optimiser: torch.optim.Optimizer) -> list[Tensor]:
    return [moment for state in optimiser.state.values() for moment in state.values()]


def load_moments(
    optimiser: torch.optim.Optimizer, saved: dict[str, Any], device: torch.device
) -> None:
    states = {int(position): dict(entry) for position, entry in saved.items()}
    if max(states, default=0) >= sum(len(group["params"]) for group in optimiser.param_groups):
        raise InputError("The checkpoint trained more parameters. Unfreeze those that it trained.")
    optimiser.load_state_dict(optimiser.state_dict() | {"state": states})
    # Fused kernels walk raw memory, so each moment must have its weight's device and layout.
    for weight, entry in optimiser.state.items():
        for key, moment in entry.items():
            like = weight if moment.shape == weight.shape else moment
            entry[key] = torch.empty_like(like, device=device).copy_(moment)


def set_rates(optimiser: torch.optim.Optimizer, lr: Scalar, momentum: Scalar | None) -> None:
    """Set the learning rate, and perhaps the momentum, of the next step."""
    lr = lr.float() if isinstance(lr, Tensor) else lr  # CUDA's fused kernels take no other type
    if isinstance(momentum, Tensor) and isinstance(optimiser, torch.optim.SGD):
        # Its fused kernel takes only a number. Decaying the buffers here comes to the same.
        buffers = [state["momentum_buffer"] for state in optimiser.state.values()]
        torch._foreach_mul_(buffers, momentum)
        momentum = 1.0
    for group in optimiser.param_groups:
        group |= {"lr": lr} if momentum is None else {"lr": lr, "momentum": momentum}
