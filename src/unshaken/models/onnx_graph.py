"""Run an ONNX graph with PyTorch's operators, which have gradients."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unshaken.errors import listing
from unshaken.models.onnx_operators import OPERATORS, before_opset_13


class Translation(nn.Module):
    """Floats become float32 buffers. Small integers, such as shapes, stay on the host."""

    def __init__(self, path: Path, input: str, outputs: list[str]) -> None:
        super().__init__()
        import onnx.inliner

        model = onnx.load(path)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        operators = OPERATORS | (before_opset_13() if opset < 13 else {})
        lacking = {
            name: {node.op_type for node in _needed(model.graph.node, [name])} - operators.keys()
            for name in outputs
        }
        if not (outputs := [name for name in outputs if not lacking[name]]):
            names = listing(sorted(set[str]().union(*lacking.values())))
            raise NotImplementedError(f"it has operators without a translation: {names}")
        nodes = _needed(model.graph.node, outputs)
        self._input, self._outputs = input, outputs
        self._constants, self._buffer_names = dict[str, Tensor](), dict[str, str]()
        for number, each in enumerate(model.graph.initializer):
            if (tensor := _tensor(each)).dtype == torch.int64:
                self._constants[each.name] = tensor
            else:
                self._buffer_names[each.name] = f"weight{number}"
                self.register_buffer(f"weight{number}", tensor)
        self._steps = [
            (operators[node.op_type], [*node.input], [*node.output], _attributes(node))
            for node in nodes
        ]
        self._last_use = {name: at for at, node in enumerate(nodes) for name in node.input}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        values = {name: getattr(self, buffer) for name, buffer in self._buffer_names.items()}
        values |= self._constants | {self._input: images, "": None}  # "" is an input left out
        for at, (operator, inputs, outputs, attributes) in enumerate(self._steps):
            given = _beside_each_other([values[name] for name in inputs], images.device)
            result = operator(*given, **attributes)
            values.update(zip(outputs, result if type(result) is tuple else [result], strict=False))
            for name in {*inputs} - {*self._outputs, ""}:
                if self._last_use[name] == at:
                    del values[name]
        return {name: values[name] for name in self._outputs}


def _beside_each_other(tensors: list[Any], device: torch.device) -> list[Any]:
    """Floats that the graph makes from constants begin on the host."""
    return [t.to(device) if t is not None and t.is_floating_point() else t for t in tensors]


def _needed(nodes: Any, outputs: list[str]) -> list[Any]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _tensor(proto: Any) -> Tensor:
    from onnx import numpy_helper

    array = numpy_helper.to_array(proto)
    return torch.from_numpy(np.array(array, None if array.dtype.kind in "biu" else np.float32))


def _attributes(node: Any) -> dict[str, Any]:
    from onnx import TensorProto, helper

    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return _tensor(value)
        return value.decode() if isinstance(value, bytes) else value

    found = {each.name: plain(helper.get_attribute_value(each)) for each in node.attribute}
    return found | ({"num_outputs": len(node.output)} if node.op_type == "Split" else {})
