"""Make ordinary modules of functions, exported graphs, and networks with several outputs."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_map, tree_map_only

from unshaken.errors import listing
from unshaken.findings import Finding, finding
from unshaken.models.inspection import digest, parameter_type
from unshaken.models.layers import Shape
from unshaken.runtime import duplicate, evaluation_mode, graph, isolated, keeping_buffers
from unshaken.runtime.outputs import score_tables

PROBED_IMAGES = 2


class Function(nn.Module):
    """A plain function from images to scores.

    The modules that it calls run in eval mode. They are no layers of this module,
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
        with ExitStack() as modes, evaluation_mode(used):

            def to_eval_mode(layer: nn.Module, _: Any) -> None:
                if getattr(layer, "training", False):
                    modes.enter_context(evaluation_mode(layer))

            modes.enter_context(register_module_forward_pre_hook(to_eval_mode))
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
        return run(images) if len(images) > 1 else tree_map(partial(_with_batch, 1), run(images))
    outputs = []
    for part in images.split(most or len(images)):
        rows = torch.arange(max(least, len(part)), device=images.device) % len(part)
        outputs.append(tree_map(partial(_with_batch, len(rows)), run(part[rows])))
    return tree_map(lambda *parts: torch.cat(parts)[: len(images)], *outputs)


def _with_batch(count: int, output: Tensor) -> Tensor:
    """A model of one image may squeeze that dimension away."""
    return output if output.shape[:1] == (count,) else output[None]


def as_module(model: Any) -> nn.Module:
    """Return the model itself if it is an ordinary module. The caller's is never changed."""
    if isinstance(model, torch.export.ExportedProgram):
        return Program(model.module())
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


def chosen_output(network: nn.Module, shape: Shape) -> tuple[str | None, list[Finding]]:
    """Return the key of the logits, if a network returns a tuple or a dict that does not say."""
    if not any(map(nn.parameter.is_lazy, network.parameters())):
        with suppress(Exception):  # a later check says what is wrong with the model
            return _last_table(network, shape)
    return None, []


def _last_table(network: nn.Module, shape: Shape) -> tuple[str | None, list[Finding]]:
    """Logits come from features, so they depend on all the layers that those do, and on more."""
    device = next((p.device for p in network.parameters()), torch.device("cpu"))
    with isolated(0, device), evaluation_mode(network), keeping_buffers(network):
        images = torch.rand(PROBED_IMAGES, *shape, device=device, dtype=parameter_type(network))
        output = network(images.requires_grad_().clone())
    every = score_tables(output)
    if every.keys() <= {"", "logits"} or hasattr(output, "logits"):
        return None, []
    # Neither an auxiliary head nor a reconstruction of the image is the answer.
    tables = {k: t for k, t in every.items() if "aux" not in k and t.numel() != images.numel()}
    layers = {
        key: {node for node in graph.nodes(table) if graph.kind(node) in graph.LAYERS}
        for key, table in (tables or every).items()
    }
    last = [key for key in layers if not any(layers[key] < other for other in layers.values())]
    if len({every[key].shape for key in last}) > 1:
        return None, []
    key = max(last, key=lambda key: len(layers[key]))
    said = finding(
        "several-outputs",
        f"the model returns {listing(every)}, and {key} was taken as its logits. To take "
        "another, name it as output.",
    )
    return key, [said] * (len(every) > 1)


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
