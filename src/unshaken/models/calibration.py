"""Calibrate probabilities by temperature scaling (Guo et al., 2017). No prediction changes."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unshaken.runtime import Runtime, graph, isolated
from unshaken.runtime.outputs import logits_in
from unshaken.runtime.precision import full_precision

LOWEST, HIGHEST = 0.01, 10.0
MOST_HEADS = 2  # a distilled transformer averages two


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Find the divisor of the logits that maximises the likelihood of the labels."""
    logits = _as_logits(logits.double()).nan_to_num(0.0, 0.0, 0.0)
    # Platt's targets: a few images that are all right do not prove certainty.
    smoothing = 1 / (len(labels) + 2)
    targets = F.one_hot(labels, logits.shape[1]) * (1 - smoothing) + smoothing / logits.shape[1]
    low, high = LOWEST, HIGHEST
    for _ in range(15):  # the likelihood has one peak, so its slope says on which side it lies
        middle = (low * high) ** 0.5
        too_sure = (((logits / middle).softmax(1) - targets) * logits).sum() > 0
        low, high = (middle, high) if too_sure else (low, middle)
    return round((low * high) ** 0.5, 4)


def _as_logits(output: Tensor) -> Tensor:
    """The logarithm of probabilities, and any other output as it is."""
    sums_to_one = (output >= 0).all() and ((output.sum(1) - 1).abs() < 0.02).all()
    return output.clamp_min(1e-30).log() if sums_to_one else output


def takes_hook(model: nn.Module, example: Tensor) -> bool:
    """TorchScript takes no hooks, and dividing probabilities would leave them no probabilities."""
    with isolated(0, example.device):
        output = Runtime(example.device).forward(model, example.detach().requires_grad_())
    last = {graph.kind(node) for node in graph.nodes(output, until=graph.LAYERS)}
    squashed = last & {"Softmax", "LogSoftmax", "Sigmoid"}
    return not squashed and not isinstance(model, torch.jit.ScriptModule)


@torch.no_grad()
def head_tensors(probe: nn.Module, example: Tensor) -> list[str]:
    """Return the names of the parameters that scale the logits linearly, if there are any.

    `probe` is changed, so pass a copy.
    """

    def forward() -> Tensor:
        with isolated(0, example.device), torch.no_grad(), full_precision():
            return _as_logits(Runtime(example.device).forward(probe, example))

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


def temperature_of(model: nn.Module) -> float:
    return vars(model).get("unshaken_temperature", 1.0)


def set_temperature(model: nn.Module, temperature: float) -> nn.Module:
    """Divide the logits in a forward hook, for a model whose weights cannot absorb the scale."""
    for layer in model.modules():
        if vars(layer).pop("unshaken_temperature", None):
            hooks = layer._forward_hooks
            del hooks[next(key for key, hook in hooks.items() if hook is _divide)]
    if temperature != 1 and not isinstance(model, torch.jit.ScriptModule):
        vars(model)["unshaken_temperature"] = temperature
        model.register_forward_hook(_divide)
    return model


def _divide(model: Any, _inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """The annotations let TorchScript compile this with a model that returns a tensor."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return _with_logits(output, logits_in(output) / model.unshaken_temperature)
    return output / model.unshaken_temperature


def _with_logits(output: Any, logits: Tensor) -> Any:
    if isinstance(output, Tensor):
        return logits
    if hasattr(output, "_replace"):
        return output._replace(logits=logits)
    output = copy.copy(output)
    if isinstance(output, MutableMapping):
        output["logits"] = logits
    else:
        object.__setattr__(output, "logits", logits)  # it may be a frozen dataclass
    return output
