"""Read a weights file, without running code from it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from unshaken.data.tensors import as_tensor
from unshaken.errors import InputError, damaged
from unshaken.file_kinds import Kind, kind_of
from unshaken.models.layers import Standardised
from unshaken.models.metadata import Metadata, WeightsMetadata
from unshaken.unpickling import Inert, as_array, load_checkpoint, load_pickle

WRAPPER = re.compile(r"(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
MODULE_PARTS = ("_modules", "_parameters", "_buffers")  # of a pickled nn.Module
WHOLE_MODELS = (Kind.ONNX, Kind.PROGRAM)


@dataclass(frozen=True)
class Weights:
    """This holds the tensors and metadata that were read from a weights file."""

    path: Path
    tensors: dict[str, Tensor]
    """Every tensor but our standardising layer's, named by all the keys that lead to it."""
    key: str | None = None
    """The user's choice among several sets of weights."""
    metadata: Metadata = field(default_factory=Metadata)
    outputs: WeightsMetadata = field(default_factory=WeightsMetadata)
    places: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The keys of the state dict that each tensor is in."""

    @cached_property
    def plain(self) -> dict[str, Tensor]:
        """The tensors, under names that do not depend on what wrote the file."""
        return {self.plain_name(name): tensor for name, tensor in self.tensors.items()}

    def plain_name(self, name: str) -> str:
        return WRAPPER.sub("", self.outputs.published_names.get(name, name))


def file_and_key(name: str | PathLike[str]) -> tuple[Path, str | None]:
    """Split FILE:KEY, unless a file has that very name."""
    whole, (file, _, key) = Path(name).expanduser(), fspath(name).rpartition(":")
    if not whole.exists() and Path(file).expanduser().is_file():
        return Path(file).expanduser(), key
    return whole, None


def read_weights(name: str | PathLike[str]) -> Weights:
    """Read safetensors, or the tensors at any depth of a checkpoint."""
    path, key = file_and_key(name)
    if not path.is_file():
        cause = "is a folder. Name the file in it" if path.is_dir() else "does not exist"
        raise InputError(f"The weights file {path} {cause}. Check its path.")
    if (kind := kind_of(path)) in WHOLE_MODELS:
        raise InputError(f"{path} is {kind}, not a weights file. Give it as the model.")
    if kind not in READERS:
        raise InputError(f"{path} is {kind}. Weights must be safetensors or a PyTorch checkpoint.")
    try:
        saved, header = READERS[kind](path)
        found = [*_tensors_in(saved, (), None, set())]
    except MemoryError:
        raise
    except Exception as error:  # each kind of damage surfaces as another exception
        raise damaged(path, error) from None
    if not found:
        raise InputError(
            f"{path} holds no state dict. Save it with torch.save(model.state_dict(), ...)."
        )
    metadata, outputs = Metadata.read(header, path), WeightsMetadata.read(header, path)
    tensors, scaling = Standardised.take_apart({name: tensor for name, tensor, _ in found})
    places = {name: place for name, _, place in found}
    if not metadata.preprocessing.resize:  # it is no export
        metadata = metadata.but(activation=outputs.activation, provenance=outputs.provenance)
    return Weights(path, tensors, key, metadata.but(**scaling), outputs, places)


def _safetensors(path: Path) -> tuple[Any, dict[str, str]]:
    with safetensors.safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118


def _checkpoint(path: Path) -> tuple[Any, dict[str, str]]:
    with path.open("rb") as file:
        return load_checkpoint(file), {}


def _pickle(path: Path) -> tuple[Any, dict[str, str]]:
    with path.open("rb") as file:
        return load_pickle(file), {}


def _npz(path: Path) -> tuple[Any, dict[str, str]]:
    with np.load(path) as arrays:
        return dict(arrays), {}


READERS = {
    Kind.SAFETENSORS: _safetensors,
    Kind.PYTORCH: _checkpoint,
    Kind.TORCHSCRIPT: _checkpoint,
    Kind.PICKLE: _pickle,
    Kind.NPZ: _npz,
}


def _tensors_in(
    value: Any, keys: tuple[str, ...], module: tuple[str, ...] | None, seen: set[int]
) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    """Yield each tensor, its dotted name, and the keys of its state dict or pickled `module`."""
    name, place = ".".join(keys), keys[:-1] if module is None else module
    if name.endswith("_extra_state") or torch.is_tensor(value):  # extra state has any type
        yield name, value, place
    elif (array := _numbers(value, module is not None)) is not None:
        yield name, as_tensor(array, "weights"), place
    elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
        items = [*(value.items() if isinstance(value, Mapping) else enumerate(value))]
        if not all(torch.is_tensor(inner) for _, inner in items):
            seen.add(id(value))  # objects may refer to each other
        if module is None and isinstance(value, Inert) and "training" in value:
            module = keys
        for key, inner in items:
            inner_keys = keys if key in MODULE_PARTS else (*keys, str(key))
            yield from _tensors_in(inner, inner_keys, module, seen)


def _numbers(value: Any, in_module: bool) -> np.ndarray | None:
    """A layer such as torchvision's Normalize keeps its statistics in lists."""
    if in_module and isinstance(value, list | tuple) and {*map(type, value)} == {float}:
        return np.array(value, np.float32)
    array = value if isinstance(value, np.ndarray) else as_array(value)
    is_usual = array is not None and array.dtype.kind in "biuf" and array.dtype.itemsize <= 8
    return array if is_usual else None
