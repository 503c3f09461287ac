"""Load a model from a .pt2 file, as torch.export saves it."""

import logging
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from unshaken.errors import InputError
from unshaken.models.metadata import KEYS, Metadata
from unshaken.models.weights import what_is_wrong


class Program(nn.Module):
    """This wraps an exported graph, whose own `train` and `eval` would raise an error."""

    def __init__(self, graph: nn.Module) -> None:
        super().__init__()
        self.graph = graph
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.graph(images)

    def train(self, mode: bool = True) -> Self:
        for layer in self.modules():
            layer.training = mode
        return self


def names_program(name: str) -> bool:
    return name.lower().endswith(".pt2")


def open_program(name: str, trust: bool) -> nn.Module:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. Check its path.")
    if not trust:
        raise InputError(
            f"Opening {path} can run code that is stored in it. If you trust where it came from, "
            "add --trust, or trust=True in Python."
        )
    text, log = dict.fromkeys(KEYS, ""), logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it would print a traceback first
    try:
        with path.open("rb") as file:
            start = file.read(512)
            file.seek(0)
            try:
                graph = torch.export.load(file, extra_files=text).module()
            except Exception as error:  # each kind of damage surfaces as another exception
                raise InputError(f"{path} {what_is_wrong(start, error)}") from None
    finally:
        log.disabled = was_disabled
    metadata = Metadata.read(text, path)
    return metadata.provenance.attach(metadata.preprocessing.attach(Program(graph)))
