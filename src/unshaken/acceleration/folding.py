"""Fold BatchNorm into convolutions, in a frozen copy of the model that attacks run on."""

import copy
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unshaken.acceleration.snapshot import check_alike
from unshaken.runtime import fused
from unshaken.runtime.isolation import duplicate
from unshaken.runtime.outputs import logits_in

Pair = tuple[str, str]
"""A pair names a convolution, and the BatchNorm that alone reads its output."""
PLAIN = int, float, str, Tensor, type(None)


class Folded:
    """`module` is the folded copy, sharing all other tensors. `refresh` it when they change."""

    def __init__(
        self, model: nn.Module, pairs: list[Pair], dtype: torch.dtype | None = None
    ) -> None:
        shared: dict[int, Tensor] = {id(buffer): buffer for buffer in model.buffers()}
        shared |= {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
        self.module = copy.deepcopy(model, shared).eval()
        self._twins = [*zip(model.modules(), self.module.modules(), strict=True)]
        self._shared = [(p, shared[id(p)]) for p in model.parameters()]
        self._layers: list[tuple[Any, Any, Any]] = []
        for names in pairs:
            conv, norm = map(model.get_submodule, names)
            folded = self.module.get_submodule(names[0])
            assert isinstance(conv, nn.Conv2d)
            weight = torch.empty_like(conv.weight, dtype=dtype)
            folded.weight = nn.Parameter(weight, requires_grad=False)
            folded.bias = nn.Parameter(weight.new_empty(len(weight)), requires_grad=False)
            self.module.set_submodule(names[1], nn.Identity())
            self._layers.append((conv, norm, folded))

    @torch.no_grad()
    def refresh(self) -> None:
        for layer, twin in self._twins:  # such as a temperature that the model's code anneals
            plain = (
                (k, v) for k, v in vars(layer).items() if isinstance(v, PLAIN) and k != "training"
            )
            vars(twin).update(plain)
        for weight, frozen in self._shared:
            if frozen.data_ptr() != weight.data_ptr():  # someone has assigned to its data
                frozen.data = weight.data
        if not self._layers:
            return
        norms = [norm for _, norm, _ in self._layers]
        scales = torch._foreach_add([n.running_var for n in norms], [n.eps for n in norms])
        torch._foreach_rsqrt_(scales)
        torch._foreach_mul_(scales, [norm.weight for norm in norms])
        means = []
        for (conv, norm, folded), scale in zip(self._layers, scales, strict=True):
            torch.mul(conv.weight, scale.view(-1, 1, 1, 1), out=folded.weight)
            means.append(norm.running_mean if conv.bias is None else norm.running_mean - conv.bias)
        biases = torch._foreach_addcmul([norm.bias for norm in norms], means, scales, -1)
        fused.copy(zip((folded.bias for *_, folded in self._layers), biases, strict=True))


@torch.no_grad()
def foldable(model: nn.Module, example: Tensor) -> list[Pair]:
    """Find pairs by observing a pass, and keep those whose folding preserves the output."""
    probe = duplicate(model).eval()
    pairs = _adjacent(probe, example)
    for name, weight in probe.named_parameters():  # one that starts at zero hides what it reads
        if not name.endswith("bias") and weight.numel() and weight.min() == weight.max():
            waves = torch.arange(1.0, weight.numel() + 1).square().sin().view(weight.shape)
            weight.copy_(waves / weight[0].numel() ** 0.5 if weight.ndim > 1 else 1 + waves / 2)
    for _, name in pairs:  # a new BatchNorm does nothing, which would hide a wrong fold
        for tensor in probe.get_submodule(name).state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.linspace(0.6, 1.4, len(tensor)))
    expected = [logits_in(probe(example.clone()))]

    def harmless(chosen: list[Pair]) -> bool:
        try:
            (folded := Folded(probe, chosen)).refresh()
            check_alike([logits_in(folded.module(example.clone()))], expected, "folding", 5e-3)
        except (RuntimeError, AttributeError):
            return False
        return True

    if harmless(pairs):
        return pairs
    pairs = [pair for pair in pairs if harmless([pair])]  # a shortcut may read a convolution too
    return pairs if harmless(pairs) else []


def _adjacent(probe: nn.Module, example: Tensor) -> list[Pair]:
    made: list[tuple[str, Tensor]] = []
    pairs, calls = [], Counter[str]()

    def watch(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[name] += 1
        if type(layer) is nn.Conv2d:
            made.append((name, output))
        elif layer.affine and layer.track_running_stats and made and inputs[0] is made[-1][1]:
            pairs.append((made[-1][0], name))

    with ExitStack() as hooks:
        for name, layer in probe.named_modules():
            if type(layer) in (nn.Conv2d, nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        probe(example.clone())
    return [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1]
