"""Make ordinary modules of functions, exported graphs, and networks with several outputs."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from unshaken.models.inspection import digest, parameter_type
from unshaken.models.layers import OneOutput, Shape
from unshaken.runtime import duplicate, evaluation_mode, graph, isolated, keeping_buffers
from unshaken.runtime.outputs import score_tables


class Function(nn.Module):
    """A plain function from images to scores.

    The modules that it can be seen to use run in eval mode. They are no layers of this module,
    since a copy of it would still call the caller's own.
    """

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.training, self.function = False, function
        used = [getattr(function, "__self__", None)]
        if inspect.isfunction(function):
            scope = inspect.getclosurevars(function)
            used += [*scope.nonlocals.values(), *scope.globals.values()]
        self._used = [nn.ModuleList(each for each in used if isinstance(each, nn.Module))]

    def forward(self, images: Tensor) -> Any:
        (used,) = self._used
        home = next(used.parameters(), images).device
        with evaluation_mode(used):
            output = self.function(images.to(home))
        return tree_map_only(Tensor, lambda scores: scores.to(images.device), output)

    def __deepcopy__(self, _: object) -> "Function":
        return Function(self.function)

    def extra_repr(self) -> str:
        return f"{getattr(self.function, '__qualname__', '')} {digest(*self._used)}"


class Program(nn.Module):
    """An exported graph. Its own `train` and `eval` raise an error, and its batch may be fixed."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph, self.batch_sizes = graph, _batch_sizes(graph)
        self.eval()

    def forward(self, images: Tensor) -> Any:
        return in_batches(self.graph, images, *self.batch_sizes)

    def train(self, mode: bool = True) -> Self:
        for layer in self.modules():
            layer.training = mode
        return self

    @property
    def input_shape(self) -> tuple[Any, ...]:
        return _input_shape(self.graph)


def in_batches(run: Callable[[Tensor], Any], images: Tensor, least: int, most: int | None) -> Any:
    """Split and pad the images for a model that takes only so many at once."""
    if least <= len(images) <= (most or len(images)):
        return run(images)
    outputs = []
    for part in images.split(most or len(images)):
        rows = torch.arange(max(least, len(part)), device=images.device) % len(part)
        outputs.append(run(part[rows]))
    return tree_map(lambda *parts: _joined(parts)[: len(images)], *outputs)


def as_module(model: Any) -> nn.Module:
    """Return the model itself if it is an ordinary module. The caller's is never changed."""
    if not isinstance(model, nn.Module):
        return Function(model)
    if not _exported_within(model):
        return model
    original, copy = nn.ModuleList([model]), nn.ModuleList([duplicate(model)])
    for path in _exported_within(original):
        layer = copy.get_submodule(path)
        layer.range_constraints = original.get_submodule(path).range_constraints  # not copied
        copy.set_submodule(path, Program(layer))
    return copy[0]


def with_one_output(network: nn.Module, shape: Shape, key: str | None) -> nn.Module:
    """Wrap a network that returns a tuple or a dict, as of its logits and its features."""
    if key is None and not any(map(nn.parameter.is_lazy, network.parameters())):
        with suppress(Exception):  # a later check says what is wrong with the model
            key = _last_table(network, shape)
    return network if key is None else OneOutput(network, key)


def _last_table(network: nn.Module, shape: Shape) -> str | None:
    """Logits come from features, so they depend on all the layers that those do, and on more."""
    device = next((p.device for p in network.parameters()), torch.device("cpu"))
    with isolated(0, device), evaluation_mode(network), keeping_buffers(network):
        images = torch.rand(2, *shape, device=device, dtype=parameter_type(network))
        output = network(images.requires_grad_().clone())
    tables = score_tables(output)
    if tables.keys() <= {"", "logits"} or hasattr(output, "logits"):
        return None
    layers = {
        key: {node for node in graph.nodes(table) if graph.kind(node) in graph.LAYERS}
        for key, table in tables.items()
    }
    last = [key for key in tables if not any(layers[key] < other for other in layers.values())]
    return last[0] if len({tables[key].shape for key in last}) == 1 else None


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([torch.atleast_1d(part) for part in parts])


def _exported_within(model: nn.Module, path: str = "") -> list[str]:
    if isinstance(model, Program):
        return []
    if isinstance(model, torch.fx.GraphModule) and hasattr(model, "range_constraints"):
        return [path.removeprefix(".")]
    children = model.named_children()
    return [
        found for name, child in children for found in _exported_within(child, f"{path}.{name}")
    ]


def _input_shape(exported: Any) -> tuple[Any, ...]:
    placeholder = next(node for node in exported.graph.nodes if node.op == "placeholder")
    return tuple(placeholder.meta["val"].shape)


def _batch_sizes(exported: Any) -> tuple[int, int | None]:
    """Return the fewest and the most images that an exported graph takes."""
    if isinstance(count := _input_shape(exported)[0], int):
        return count, count
    limits = exported.range_constraints.get(count.node.expr)
    if limits is None:
        return 1, None
    most = int(limits.upper) if limits.upper < sys.maxsize else None
    return int(limits.lower) if limits.lower > 2 else 1, most  # 2 stands for any count
