"""Write a network as Python source that needs nothing but PyTorch."""

import re
from textwrap import indent
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from unshaken.deployment.formats import quietly, traced
from unshaken.errors import InputError
from unshaken.runs.files import snapshot

SOURCE = '''"""A classifier for images with pixels from 0 to 1, traced in eval mode.

model = Model()
model.load_state_dict(torch.load("{weights}"))
"""

from math import inf, nan

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{tensors}

{forward}
'''


def definition(model: nn.Module, example: Tensor, weights: str) -> tuple[str, dict[str, Tensor]]:
    """Return the source of a class `Model`, and the state dict that it loads from `weights`."""
    with quietly():
        program = traced(model, example)
    stored = {**program.state_dict, **program.constants}
    inputs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
    graph, state, lines = fx.Graph(), {}, []
    images, copies = graph.placeholder("images"), dict[fx.Node, fx.Node]()
    for node in program.graph.nodes:
        if node.op == "get_attr":
            raise InputError(
                "The model branches or changes its precision, so it has no plain trace."
            )
        if node.op == "output":
            graph.output(copies[node.args[0][-1]])
        elif node.op != "placeholder":
            if "assert" not in str(node.target):
                copies[node] = _on_device_of(images, graph.node_copy(node, copies.__getitem__))
        elif (spec := inputs[node.name]).kind == InputKind.USER_INPUT:
            copies[node] = images
        elif node.users:
            name = re.sub("^(.)_model_", r"\1_", node.name)
            state[name], copies[node] = stored[spec.target], graph.get_attr(name)
            lines.append(_declared(name, state[name], spec.kind == InputKind.PARAMETER))
    forward = graph.python_code("self").src.strip()
    forward = re.sub(r";  .* = None$", "", forward, flags=re.MULTILINE)
    text = SOURCE.format(
        weights=weights, tensors=indent("\n".join(lines), " " * 8), forward=indent(forward, " " * 4)
    )
    return text, snapshot(state)


def _on_device_of(images: fx.Node, node: fx.Node) -> fx.Node:
    """The trace names the CPU wherever the model made or moved a tensor."""
    with node.graph.inserting_before(node):

        def replaced(value: Any) -> Any:
            is_device = isinstance(value, torch.device)
            return node.graph.call_function(getattr, (images, "device")) if is_device else value

        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), replaced)
    return node


def _declared(name: str, tensor: Tensor, is_parameter: bool) -> str:
    dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    empty = f"torch.empty({tuple(tensor.shape)}{dtype})"
    if is_parameter and tensor.is_floating_point():
        return f"self.{name} = nn.Parameter({empty})"
    return f'self.register_buffer("{name}", {empty})'
