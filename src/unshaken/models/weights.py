"""Read a weights file, without running code from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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
from unshaken.unpickling import as_array, load_checkpoint, load_pickle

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
        found = dict(_tensors_in(saved, ()))
    except MemoryError:
        raise
    except Exception as error:  # each kind of damage surfaces as another exception
        raise damaged(path, error) from None
    if not found:
        raise InputError(
            f"{path} holds no state dict. Save it with torch.save(model.state_dict(), ...)."
        )
    metadata, outputs = Metadata.read(header, path), WeightsMetadata.read(header, path)
    tensors, scaling = Standardised.take_apart(found)
    if not metadata.preprocessing.resize:  # it is no export
        metadata = metadata.but(activation=outputs.activation, provenance=outputs.provenance)
    return Weights(path, tensors, key, metadata.but(**scaling), outputs)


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


def _tensors_in(value: Any, keys: tuple[str, ...], seen: set[int] | None = None) -> Iterator[Any]:
    """Yield each tensor with its dotted name. An object's attributes count as its keys."""
    array = value if isinstance(value, np.ndarray) else as_array(value)
    if keys and keys[-1].endswith("_extra_state"):  # a layer's own data, of any type
        yield ".".join(keys), value
    elif torch.is_tensor(value) or (array is not None and array.dtype.kind in "biuf"):
        yield ".".join(keys), as_tensor(value if array is None else array, "weights")
    elif isinstance(value, Mapping | list | tuple) and id(value) not in (seen := seen or set()):
        seen.add(id(value))  # objects may refer to each other
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(inner, keys if key in MODULE_PARTS else (*keys, str(key)), seen)
