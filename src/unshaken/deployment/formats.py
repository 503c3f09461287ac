"""The export formats. Each returns a file's bytes, and a function that runs those bytes."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor, nn

from unshaken.errors import require
from unshaken.models import Standardised
from unshaken.models.calibration import temperature_of
from unshaken.models.layers import network_of
from unshaken.models.matching import published_names
from unshaken.models.metadata import Metadata, WeightsMetadata
from unshaken.runs.files import snapshot
from unshaken.runtime import duplicate, load_state
from unshaken.runtime.outputs import logits_in

Exported = tuple[bytes, Callable[[Tensor], Tensor]]


def as_onnx(model: nn.Module, example: Tensor, metadata: Metadata) -> Exported:
    for package in "onnx", "onnxscript", "onnxruntime":
        require(package, "onnx")
    import onnxruntime

    with quietly():
        program = torch.onnx.export(
            traced(model, example),
            dynamic_shapes=({0: "batch"},),
            input_names=["images"],
            output_names=["logits"],
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # they hold paths on this machine
    program.model.metadata_props.update(metadata.as_text())
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


def as_program(model: nn.Module, example: Tensor, metadata: Metadata) -> Exported:
    file = io.BytesIO()
    with quietly():
        torch.export.save(traced(model, example), file, extra_files=metadata.as_text())
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def as_weights(model: nn.Module, example: Tensor, metadata: Metadata) -> Exported:
    """Save the weights under the network's own keys, so that its own library can load them."""
    blank = duplicate(model)
    network = network_of(blank)
    metadata = metadata.but(**blank.scaling) if isinstance(blank, Standardised) else metadata
    names = published_names(network)
    outputs = WeightsMetadata(temperature=temperature_of(blank), published_names=names)
    text = metadata.as_text() | outputs.as_text()
    text |= {"format": "pt"}  # the transformers library requires this key
    content = safetensors.torch.save(snapshot(network.state_dict()), text)
    for tensor in network.state_dict().values():
        tensor.zero_()
    load_state(network, safetensors.torch.load(content))
    return content, _Plain(blank)


FORMATS = {".onnx": as_onnx, ".pt2": as_program, ".safetensors": as_weights}


class _Plain(nn.Module):
    """Returns a tensor, whatever container the model puts its logits in."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return logits_in(self.model(images.clone()))  # it may change its input in place


def traced(model: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    any_count = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(_Plain(model), (example,), dynamic_shapes=any_count)
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it holds paths on this machine
    return program


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters, whose many warnings concern only their own developers."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
