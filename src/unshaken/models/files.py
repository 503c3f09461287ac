"""Open a file that holds a whole model: ONNX, TorchScript, or a program from torch.export."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unshaken.data import Resize
from unshaken.errors import InputError, first_line
from unshaken.file_kinds import Kind, kind_of
from unshaken.models.adapters import Program
from unshaken.models.metadata import KEYS, Metadata
from unshaken.models.onnx_model import OnnxModel
from unshaken.models.weights import READERS

SUFFIXES = (".pt2", ".onnx", ".pt", ".pth", ".ts", ".jit", ".torchscript", ".safetensors", ".ckpt")
Opened = tuple[nn.Module, dict[str, str], tuple[Any, ...]]
"""A module, the file's metadata, and as much as is known of the shape of one image."""


def names_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in SUFFIXES or (path.is_file() and kind_of(path) != Kind.TEXT)


def open_file(name: str, trust: bool) -> nn.Module:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. Check its path.")
    if (kind := kind_of(path)) not in OPENERS:
        advice = "A model file must be ONNX, TorchScript or .pt2."
        if kind in READERS:
            advice = "It holds no network that can be opened alone. Name one, and give it weights."
        raise InputError(f"{path} is {kind}. {advice}")
    if kind != Kind.ONNX and not trust:
        raise InputError(
            f"Opening {path}, {kind}, can run code that is stored in it. If you trust where it "
            "came from, add --trust, or trust=True in Python."
        )
    try:
        model, text, shape = OPENERS[kind](path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise InputError(
            f"{path} is {kind}, but does not open ({first_line(error)}). It is damaged, or needs "
            "other operators or another release of its library."
        ) from None
    metadata = Metadata.read(text, path)
    preprocessing = metadata.preprocessing
    if not preprocessing.resize and len(shape) == 3 and all(type(size) is int for size in shape):
        resize = Resize(size=shape[1:], channels=shape[0])
        preprocessing = preprocessing.but(resize=resize, knows_resizing=False)
    return metadata.provenance.attach(preprocessing.attach(model))


def _program(path: Path) -> Opened:
    text, log = dict.fromkeys(KEYS, ""), logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it would print a traceback first
    try:
        with path.open("rb") as file:
            program = Program(torch.export.load(file, extra_files=text).module())
    finally:
        log.disabled = was_disabled
    return program, text, program.input_shape[1:]


def _torchscript(path: Path) -> Opened:
    with warnings.catch_warnings(action="ignore"):  # PyTorch has deprecated the format
        return torch.jit.load(path, "cpu").eval(), {}, ()


def _onnx(path: Path) -> Opened:
    model = OnnxModel(path)
    return model, model.session.metadata, model.session.shape


OPENERS: dict[Kind, Callable[[Path], Opened]] = {
    Kind.PROGRAM: _program,
    Kind.TORCHSCRIPT: _torchscript,
    Kind.ONNX: _onnx,
}
