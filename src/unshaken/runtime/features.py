"""Read the outputs of a model's inner layers during a pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from unshaken.errors import InputError, unknown

PENULTIMATE = "penultimate"


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """Find a layer by its name in the model, or in the network that `Standardised` wraps."""
    layers = dict(model.named_modules())
    layers = {key.removeprefix("network."): layer for key, layer in layers.items()} | layers
    if linear := [layer for layer in model.modules() if isinstance(layer, nn.Linear)]:
        layers[PENULTIMATE] = linear[-1]
    if name not in layers:
        raise unknown("layer", name, filter(None, layers))
    return layers[name]


@contextmanager
def capturing(model: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Collect the layers' outputs in the block. If a layer runs twice, the last one is kept."""
    found: dict[str, Tensor] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        features = inputs[0] if name == PENULTIMATE else output
        if not isinstance(features, Tensor):
            raise InputError(f"The layer {name!r} returns a {type(output).__name__}, not a tensor.")
        found[name] = features.clone()  # the next layer may work in place

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(find_layer(model, name).register_forward_hook(partial(note, name)))
        yield found
