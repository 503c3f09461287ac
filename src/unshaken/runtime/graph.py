"""Inspect and patch the autograd graph, which shows the operations even of TorchScript."""

from collections.abc import Iterator
from typing import Any

from torch import Size, Tensor

ROUNDING = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")
SATURATING = ("Sigmoid", "Tanh")  # their gradient comes from an output that rounds to its limit
LAYERS = ("Addmm", "Mm", "Mv", "Bmm", "Linear", "Convolution")


def nodes(output: Tensor, until: tuple[str, ...] = ()) -> Iterator[Any]:
    """Yield the autograd nodes behind `output`, stopping before the kinds in `until`."""
    pending, seen = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen and kind(node) not in until:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node


def kind(node: Any) -> str:
    """Return the operation's name, such as "Round" or "Softmax"."""
    return node.name().partition("Backward")[0]


def convolutions(output: Tensor) -> list[tuple[Size, tuple[int, ...]]]:
    """Return the weight shape and stride of each convolution that led to `output`."""
    found = (node for node in nodes(output) if kind(node) == "Convolution")
    return [(node._saved_weight.shape, node._saved_stride) for node in found]


def pass_straight_through(node: Any) -> None:
    node.register_hook(lambda _, incoming: incoming)


def drop_nans(node: Any) -> None:
    node.register_hook(
        lambda gradients, _: tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in gradients)
    )
