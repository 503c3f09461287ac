"""Calibrate probabilities by temperature scaling (Guo et al., 2017). No prediction changes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshaken.runtime import Runtime, isolated
from unshaken.runtime.hardware import logits_in
from unshaken.runtime.precision import full_precision

LOWEST, HIGHEST = 0.05, 10.0
MOST_HEADS = 2  # a distilled transformer averages two


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Find the divisor of the logits that maximises the likelihood of the labels."""
    logits = logits.double().nan_to_num(0.0, 0.0, 0.0)
    # Platt's targets: a few images that are all right do not prove certainty.
    smoothing = 1 / (len(labels) + 2)
    targets = F.one_hot(labels, logits.shape[1]) * (1 - smoothing) + smoothing / logits.shape[1]
    low, high = LOWEST, HIGHEST
    for _ in range(14):  # the likelihood has one peak, so its slope says on which side it lies
        middle = (low * high) ** 0.5
        too_sure = (((logits / middle).softmax(1) - targets) * logits).sum() > 0
        low, high = (middle, high) if too_sure else (low, middle)
    return round((low * high) ** 0.5, 4)


@torch.no_grad()
def head_tensors(probe: nn.Module, example: Tensor) -> list[str]:
    """Return the names of the parameters that scale the logits linearly, if there are any.

    `probe` is changed, so pass a copy.
    """

    def forward() -> Tensor:
        with isolated(0, example.device), torch.no_grad(), full_precision():
            return Runtime(example.device).forward(probe, example)

    classes = forward().shape[1]
    heads = [
        dict(layer.named_parameters(name, recurse=False))
        for name, layer in probe.named_modules()
        if (sizes := {len(p) for p in layer.parameters(recurse=False) if p.ndim})
        and sizes <= {classes, 1 if classes == 2 else classes}
    ]
    for count in range(1, min(MOST_HEADS, len(heads)) + 1):
        tensors = {name: p for head in heads[-count:] for name, p in head.items()}
        outputs = []
        for tensor in tensors.values():  # a head may start at zero
            tensor.copy_(torch.linspace(-20, 20, tensor.numel()).sin().view(tensor.shape) / 4)
        for _ in range(2):
            outputs.append(forward())
            torch._foreach_mul_([*tensors.values()], 2)
        expected, found = (z - z.mean(1, keepdim=True) for z in (2 * outputs[0], outputs[1]))
        if (found - expected).norm() < 1e-3 * expected.norm():
            return [*tensors] if all(p.requires_grad for p in tensors.values()) else []
    return []


def with_head_divided(
    weights: Mapping[str, Tensor], head: list[str], temperature: float
) -> dict[str, Tensor]:
    return {**weights, **{name: weights[name] / temperature for name in head}}


@dataclass(frozen=True)
class _Divide:
    temperature: float

    def __call__(self, _model: nn.Module, _inputs: object, output: object) -> Tensor:
        return logits_in(output) / self.temperature


def temperature_of(model: nn.Module) -> float:
    hooks = model._forward_hooks.values()
    return next((hook.temperature for hook in hooks if isinstance(hook, _Divide)), 1.0)


def set_temperature(model: nn.Module, temperature: float) -> nn.Module:
    """Divide the logits in a forward hook, for a model whose weights cannot absorb the scale."""
    for key, hook in list(model._forward_hooks.items()):
        if isinstance(hook, _Divide):
            del model._forward_hooks[key]
    if temperature != 1:
        with suppress(RuntimeError):  # TorchScript takes no hooks
            model.register_forward_hook(_Divide(temperature))
    return model
